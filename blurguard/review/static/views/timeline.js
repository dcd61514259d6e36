// The seek bar, with markers for visible people, the selected card, unsure ranges, findings and cuts.
import { getSelectedCard } from "../cards.js";
import { seek } from "../player.js";
import { state } from "../state.js";
import { mergeRanges } from "../tracks.js";
import { html, useMemo } from "../vendor/preact-htm.js";

const MAX_MERGED_GAP_FRACTION = 1 / 400; // of the duration; a smaller gap is too narrow to see

function Markers({ variant, ranges }) {
  const { endTime } = state.detail;
  const toPercent = (time) => `${(100 * time) / endTime}%`;
  return mergeRanges(ranges, MAX_MERGED_GAP_FRACTION * endTime).map(
    ([start, end]) => html`<i class=${variant} style=${{ left: toPercent(start), width: toPercent(end - start) }} />`,
  );
}

export function Timeline() {
  const { detail, selectedKey } = state;
  const markers = useMemo(() => {
    const people = [...detail.people.values()];
    const selectedPerson = getSelectedCard()?.members[0];
    const rangesByVariant = {
      keep: people.filter((person) => person.visible).flatMap((person) => person.spans),
      selected: selectedPerson?.spans ?? [],
      unsure: people.flatMap((person) => person.unsure),
      anchor: (selectedPerson?.placed ?? []).map((time) => [time, time]),
      finding: detail.findings.map(({ track }) => [track[0][0], track.at(-1)[0]]),
      cut: detail.cuts.map((time) => [time, time]),
    };
    return Object.entries(rangesByVariant).map(([variant, ranges]) => html`<${Markers} variant=${variant} ranges=${ranges} />`);
  }, [detail, selectedKey]);
  return html`
    <div id="timeline">
      <div class="markers" title="Green: someone is visible. Blue: the chosen card. Striped: a box may stray. Red: a finding.">${markers}</div>
      <input id="seek" type="range" aria-label="Time" min="0" max=${detail.endTime} value=${state.time} onInput=${(event) => seek(event.target.valueAsNumber)} />
    </div>`;
}
