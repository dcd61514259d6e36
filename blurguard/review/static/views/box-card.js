// The card of a drawn box or a never-mask area.
import { setVerdict } from "../actions.js";
import { applyBoxAction } from "../box-editor.js";
import { formatRange, STYLES } from "../labels.js";
import { seek } from "../player.js";
import { state } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { Card, OverrideDropdown } from "./card.js";

function getBadgeProps({ kind, verdict, unsure }) {
  if (kind === "clear") return { variant: "needs-review", badge: "Faces here show" };
  if (verdict === "keep") return { variant: "needs-review", badge: "Off: hides nothing" };
  return unsure.length ? { variant: "needs-review", badge: "May stray" } : { variant: "hide", badge: "Hidden" };
}

export function BoxCard({ card }) {
  const [box] = card.members;
  const { endTime, secondsPerPts } = state.detail;
  const isTracked = box.placed.length > 0;
  const isVideo = endTime > 0;
  const renderButton = (action, label) => html`<button data-action=${action} onClick=${() => applyBoxAction(box, action)}>${label}</button>`;
  const renderSeekButton = (range) => html`
    <button data-action="seek" onClick=${() => seek((range[0] + range[1]) / 2)}>${formatRange(range, secondsPerPts)}</button>`;
  const description = isVideo ? `${isTracked ? "Followed" : "Pinned"}, ${box.spans.map((span) => formatRange(span, secondsPerPts)).join(", ")}` : "";
  return html`
    <${Card} card=${card} title=${box.title} description=${description} ...${getBadgeProps(box)}>
      ${box.unsure.length > 0 && html`
        <div class="row unsure">
          <span>Unsure here. Drag the box back if it is off:</span>
          ${box.unsure.map(renderSeekButton)}
          ${renderButton("accept", "It is fine")}
        </div>`}
      <div class="row">
        ${box.kind === "region" && box.verdict === "keep" && html`<button onClick=${() => setVerdict([box], "hide")}>Turn on</button>`}
        <${OverrideDropdown} members=${card.members} field="style" label="Style" options=${STYLES} />
        ${isVideo && [
          isTracked ? renderButton("pin", "Pin") : renderButton("unpin", "Follow"),
          renderButton("start", "Start here"),
          renderButton("end", "End here"),
        ]}
        ${renderButton("delete", "Delete")}
      </div>
    <//>`;
}
