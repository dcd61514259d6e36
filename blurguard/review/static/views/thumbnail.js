// A face thumbnail. It plays a short clip on hover, or while `playing` is set.
import { getImageUrl } from "../cards.js";
import { state, updateState } from "../state.js";
import { html, useState } from "../vendor/preact-htm.js";

export function Thumbnail({ person, playing }) {
  const [isHovered, setHovered] = useState(false);
  const url = getImageUrl(person, "thumbnail");
  const handleLoad = () => updateState({ loadedThumbnails: state.loadedThumbnails.add(url) });
  return html`
    <span class="thumbnail" onMouseEnter=${() => setHovered(true)} onMouseLeave=${() => setHovered(false)}>
      <img key=${url} loading="lazy" src=${url} alt=${person.title} onLoad=${handleLoad} />
      ${(isHovered || playing) && html`<img class="clip" src=${getImageUrl(person, "clip")} alt="" />`}
    </span>`;
}
