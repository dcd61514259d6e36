// Components shared by person cards and box cards.
import { selectCard, setVerdict } from "../actions.js";
import { state } from "../state.js";
import { html, useState } from "../vendor/preact-htm.js";
import { Dropdown, getCommonValue } from "./dropdown.js";
import { Thumbnail } from "./thumbnail.js";

/** `variant` is the CSS class that sets the color: "keep", "hide" or "needs-review". */
export function Card({ card, variant, title, badge, description, children }) {
  const [isFocused, setFocused] = useState(false);
  const handleClick = (event) => event.target.closest("a") || selectCard(card.key, { seekToPerson: !event.target.closest("button, label") });
  const handleFocus = () => {
    setFocused(true);
    if (state.selectedKey !== card.key) selectCard(card.key);
  };
  return html`
    <li class="card ${variant}" data-key=${card.key} tabindex="0" aria-current=${String(state.selectedKey === card.key)}
      onClick=${handleClick} onFocus=${handleFocus} onBlur=${() => setFocused(false)}>
      <${Thumbnail} person=${card.members[0]} playing=${isFocused} />
      <div class="summary">
        <h3>${title} <span class="badge ${variant}">${badge}</span></h3>
        <p class="muted">${description}</p>
      </div>
      ${children}
    </li>`;
}

/** Overrides the render option `field` ("style" or "cover") for the hidden `members`. */
export function OverrideDropdown({ members, field, label, options }) {
  const hiddenMembers = members.filter((person) => person.verdict === "hide");
  const value = getCommonValue(hiddenMembers.map((person) => person[field] ?? "default"));
  const handleSelect = (option) => setVerdict(hiddenMembers, "hide", { [field]: option });
  return hiddenMembers.length > 0 && html`<${Dropdown} label=${label} value=${value} options=${["default", ...options]} onSelect=${handleSelect} />`;
}
