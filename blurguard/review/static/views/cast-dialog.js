// The dialog that adds a person to the cast. Merging into an existing name needs confirmation.
import { addToCast } from "../actions.js";
import { state, updateState } from "../state.js";
import { html, useLayoutEffect, useRef } from "../vendor/preact-htm.js";
import { Thumbnail } from "./thumbnail.js";

export function CastDialog() {
  const { person, name, existingName } = state.castDialog;
  const dialogRef = useRef();
  useLayoutEffect(() => dialogRef.current.showModal(), []);
  const closeDialog = () => updateState({ castDialog: null });
  const handleSubmit = (event) => {
    event.preventDefault();
    addToCast(event.target.elements.name.value, false);
  };
  return html`
    <dialog ref=${dialogRef} oncancel=${closeDialog}>
      <${Thumbnail} person=${person} />
      ${existingName
        ? html`<p><b>${existingName}</b> is already in the cast. If this is someone else, adding them would keep or hide both as one.</p>
            <div class="row">
              <button class="primary" onClick=${() => updateState({ castDialog: { person, name } })}>Use another name</button>
              <button onClick=${() => addToCast(name, true)}>It is the same person</button>
              <button onClick=${closeDialog}>Cancel</button>
            </div>`
        : html`<form class="row" onSubmit=${handleSubmit}>
            <label>Add to the cast as <input name="name" required maxlength="100" autocomplete="off" /></label>
            <button class="primary">Add</button><button type="button" onClick=${closeDialog}>Cancel</button>
          </form>`}
    </dialog>`;
}
