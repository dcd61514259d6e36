// A labeled, controlled <select>: each render resets it to the server's value.
import { html } from "../vendor/preact-htm.js";

/** Returns the value that all `values` equal, or "mixed". */
export const getCommonValue = (values) => (new Set(values).size > 1 ? "mixed" : values[0]);

export const Dropdown = ({ label, value, options, onSelect, disabled }) => html`
  <label class="dropdown">${label}
    <select aria-label=${label} value=${value} disabled=${disabled} onChange=${(event) => onSelect(event.target.value)}>
      ${value === "mixed" && html`<option value="mixed" disabled>mixed</option>`}
      ${options.map((option) => html`<option key=${option} value=${option}>${option}</option>`)}
    </select>
  </label>`;
