// The card sections: visible people, close calls, drawn boxes, and the hidden crowd, which starts collapsed.
import { CARDS_PER_PAGE, hasVisibleMember } from "../cards.js";
import { formatCount } from "../labels.js";
import { getOpenFile, state, updateState } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { BoxCard } from "./box-card.js";
import { PersonCard } from "./person-card.js";

function CardList({ section, CardComponent = PersonCard }) {
  const cards = state.sections[section];
  const limit = state.cardLimits[section] ?? CARDS_PER_PAGE;
  const showMoreCards = () => updateState({ cardLimits: { ...state.cardLimits, [section]: limit + 2 * CARDS_PER_PAGE } });
  return html`
    <ul class="cards">${cards.slice(0, limit).map((card) => html`<${CardComponent} key=${card.key} card=${card} />`)}</ul>
    ${cards.length > limit && html`<button onClick=${showMoreCards}>Show more (${cards.length - limit} not shown)</button>`}`;
}

export function Sections() {
  if (!state.sections) return html`<div />`;
  const { visible, closeCalls, boxes, crowd } = state.sections;
  const files = getOpenFile() ? [getOpenFile()] : state.session.files;
  const visibleCount = visible.filter(hasVisibleMember).length;
  const notReadyCount = files.filter((file) => !file.ready).length;
  const clearAreaFileNames = files.filter((file) => file.clearAreaCount).map((file) => file.name);
  const headline = visibleCount || notReadyCount ? `${formatCount(visibleCount, "person stays", "people stay")} visible` : "Nobody who was found stays visible";
  const hiddenCount = files.reduce((sum, file) => sum + file.hiddenCount, 0);
  return html`
    <div id="people">
      <section id="visible">
        <h2>${headline} ${notReadyCount > 0 && html`<small>not counting ${formatCount(notReadyCount, "file")} that ${notReadyCount > 1 ? "are" : "is"} not open</small>`}</h2>
        ${clearAreaFileNames.length > 0 && html`<p class="warning">Any face inside a never-mask area shows too, in ${clearAreaFileNames.join(", ")}.</p>`}
        <${CardList} section="visible" />
      </section>
      ${closeCalls.length > 0 && html`
        <section id="close-calls"><h2>Close calls <small>hidden unless you keep them</small></h2><${CardList} section="closeCalls" /></section>`}
      ${boxes.length > 0 && html`<section id="boxes"><h2>Your boxes</h2><${CardList} section="boxes" CardComponent=${BoxCard} /></section>`}
      ${hiddenCount > 0 && html`
        <section id="crowd">
          <h2><button class="disclosure" aria-expanded=${String(state.crowdExpanded)} onClick=${() => updateState({ crowdExpanded: !state.crowdExpanded })}>
            Hidden crowd <small>${formatCount(getOpenFile() ? crowd.length : hiddenCount, "face")}</small>
          </button></h2>
          ${state.crowdExpanded && html`<${CardList} section="crowd" />${!getOpenFile() && html`<${CrowdLinks} files=${files} />`}`}
        </section>`}
    </div>`;
}

const CrowdLinks = ({ files }) => html`
  <p class="row">
    ${files.filter((file) => file.hiddenCount).map((file) => html`<a class="button" href=${`#${file.index + 1}/crowd`}>${file.name}: ${file.hiddenCount}</a>`)}
  </p>`;
