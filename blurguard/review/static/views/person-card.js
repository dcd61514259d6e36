// The card of one person, with a thumbnail for each file that they appear in.
import { navigateTo, openCastDialog, setVerdict, splitPerson } from "../actions.js";
import { canKeep, getPersonKey, hasVisibleMember } from "../cards.js";
import { COVERS, describeVerdict, formatRange, STYLES } from "../labels.js";
import { state } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { Card, OverrideDropdown } from "./card.js";
import { Thumbnail } from "./thumbnail.js";

const MAX_LISTED_SPANS = 3;

function VerdictButtons({ members }) {
  const renderButton = (verdict, label, disabled) => html`
    <button data-action=${verdict} disabled=${disabled} aria-pressed=${String(members.every((person) => person.verdict === verdict))}
      onClick=${() => setVerdict(members, verdict)}>${label}${members.length > 1 ? " everywhere" : ""}</button>`;
  return html`<span class="switch">${renderButton("keep", "Keep", !canKeep(members))}${renderButton("hide", "Hide", false)}</span>`;
}

function Member({ person, isOnlyMember }) {
  const fileName = state.session.files[person.file].name;
  const handleClick = (event) => {
    event.preventDefault();
    navigateTo(person.file, person);
  };
  const link = html`<a href=${`#${person.file + 1}`} title=${fileName} onClick=${handleClick}>${fileName}</a>`;
  if (isOnlyMember) return html`<li class="only-member">In ${link}</li>`;
  const [oppositeVerdict, label] = person.verdict === "keep" ? ["hide", "Hide"] : ["keep", "Keep"];
  return html`
    <li class=${person.visible ? "keep" : "hide"}>
      <${Thumbnail} person=${person} />${link}<small>${person.visible ? "Visible" : "Hidden"}${person.doubt && "?"}</small>
      <button aria-label=${`${label} in ${fileName}`} onClick=${() => setVerdict([person], oppositeVerdict)}>${label}</button>
    </li>`;
}

function SpanList({ spans }) {
  const labels = spans.slice(0, MAX_LISTED_SPANS).map((span) => formatRange(span, state.detail.secondsPerPts));
  return html`<p class="muted">${labels.join(", ")}${spans.length > MAX_LISTED_SPANS && `, and ${spans.length - MAX_LISTED_SPANS} more`}</p>`;
}

export function PersonCard({ card }) {
  const { members } = card;
  const [firstMember] = members;
  const visibleCount = members.filter((person) => person.visible).length;
  const badge = !visibleCount ? "Hidden" : visibleCount < members.length ? `Visible in ${visibleCount} of ${members.length}` : "Visible";
  const variant = members.some((person) => person.doubt || person.exposed) ? "needs-review" : hasVisibleMember(card) ? "keep" : "hide";
  const defaultTitle = members.length > 1 ? `In ${members.length} files` : state.detail ? firstMember.title : "In 1 file";
  const title = members.find((person) => person.name)?.name ?? defaultTitle;
  const isVideo = state.detail?.endTime > 0;
  return html`
    <${Card} card=${card} variant=${variant} title=${title} badge=${badge} description=${describeVerdict(members)}>
      <div class="row verdicts"><${VerdictButtons} members=${members} /></div>
      ${isVideo && html`<${SpanList} spans=${firstMember.spans} />`}
      ${!state.detail && html`
        <ul class="members">${members.map((person) => html`<${Member} key=${getPersonKey(person)} person=${person} isOnlyMember=${members.length === 1} />`)}</ul>`}
      <div class="row">
        <${OverrideDropdown} members=${members} field="style" label="Style" options=${STYLES} />
        <${OverrideDropdown} members=${members} field="cover" label="Cover" options=${COVERS} />
        ${isVideo && html`<button data-action="split" title="From this frame on, this is someone else" onClick=${() => splitPerson(firstMember)}>Split</button>`}
        <button data-action="cast" title="Remember this person by name" onClick=${() => openCastDialog(firstMember)}>Cast</button>
      </div>
    <//>`;
}
