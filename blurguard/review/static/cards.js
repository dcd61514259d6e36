// The card model. A card is one drawn box, or one person with a member for each file that they appear in.
import { state } from "./state.js";

export const CARDS_PER_PAGE = 24; // bounds the DOM size for plans with thousands of people
const SECTION_NAMES = ["visible", "closeCalls", "boxes", "crowd"];

export const getPersonKey = (person) => `${person.file}/${person.id}`;

/** Returns the fields that identify a person in a request. The server rejects a stale fingerprint. */
export const toPersonReference = ({ file, id, fingerprint }) => ({ file, id, fingerprint });

/** `imageKind` is "thumbnail" or "clip". */
export const getImageUrl = ({ file, id, fingerprint }, imageKind) => `files/${file}/people/${id}/${fingerprint}/${imageKind}`;

export const hasVisibleMember = (card) => card.members.some((person) => person.visible);
const needsReview = (card) => card.members.some((person) => person.doubt);

function selectSection(card, previousSection) {
  if (card.members[0].kind !== "face") return "boxes";
  if (hasVisibleMember(card)) return "visible";
  if (previousSection === "visible" || previousSection === "closeCalls") return previousSection;
  return needsReview(card) ? "closeCalls" : "crowd";
}

/**
 * Returns the cards of each section, one card for each array of members in `groups`.
 * A card that becomes hidden keeps its position in `previousSections`, so that nothing moves under the pointer.
 */
export function buildSections(groups, previousSections) {
  const previousPositions = new Map(
    SECTION_NAMES.flatMap((section) => (previousSections?.[section] ?? []).map((card, index) => [card.key, { section, index }])),
  );
  const sections = Object.fromEntries(SECTION_NAMES.map((section) => [section, []]));
  for (const members of groups) {
    const card = { key: getPersonKey(members[0]), members };
    const previous = previousPositions.get(card.key);
    const section = selectSection(card, previous?.section);
    const rank = previous?.section === section ? previous.index : groups.length + previousPositions.size + !needsReview(card);
    sections[section].push({ ...card, rank });
  }
  for (const section of SECTION_NAMES) sections[section].sort((a, b) => a.rank - b.rank);
  return sections;
}

export const listCards = () => SECTION_NAMES.flatMap((section) => state.sections?.[section] ?? []);
export const getSelectedCard = () => listCards().find((card) => card.key === state.selectedKey);

/** Returns the state changes that make the page list the card with this `key`. */
export function getChangesToReveal(key) {
  for (const section of SECTION_NAMES) {
    const index = state.sections?.[section].findIndex((card) => card.key === key) ?? -1;
    if (index < 0) continue;
    const cardLimits = { ...state.cardLimits, [section]: Math.max(state.cardLimits[section] ?? CARDS_PER_PAGE, index + 1) };
    return { cardLimits, crowdExpanded: state.crowdExpanded || section === "crowd" };
  }
  return {};
}

/** Cross-file grouping can be wrong, so a group can be kept only after every member's thumbnail has loaded. */
export const canKeep = (members) =>
  members.length === 1 || members.every((person) => state.loadedThumbnails.has(getImageUrl(person, "thumbnail")));
