// User-facing labels and text formatting.

export const STYLES = ["blur", "pixelate", "solid", "sticker", "inpaint"];
export const COVERS = ["head", "body"];

// Keyed by the plan's `by` field.
const VERDICT_SOURCE_LABELS = {
  user: "Your choice",
  everyone: "Everyone is hidden",
  audit: "Found by the check",
  cast: "A known person",
};
// Keyed by the plan's `doubt` field.
const REVIEW_REASON_LABELS = {
  "close keep": "May be a passer-by",
  "close hide": "May be a subject",
  "unfamiliar scene": "An unfamiliar kind of scene",
  "faint crowd": "One of many faint faces: others may show, so check the output",
};
const STATUS_LABELS = {
  opening: "Opening",
  comparing: "Comparing…",
  "not rendered": "Not rendered",
  rendered: "Rendered",
  "out of date": "Out of date",
  failed: "Failed",
};

export const formatCount = (count, singular, plural = `${singular}s`) => `${count} ${count === 1 ? singular : plural}`;
export const formatStatus = (file) => STATUS_LABELS[file.status];

/** Returns `time`, in units of `secondsPerPts`, as "M:SS.CC". */
export function formatTime(time, secondsPerPts) {
  const centiseconds = Math.round(time * secondsPerPts * 100);
  return `${Math.floor(centiseconds / 6000)}:${((centiseconds % 6000) / 100).toFixed(2).padStart(5, "0")}`;
}

export const formatRange = (range, secondsPerPts) => range.map((time) => formatTime(time, secondsPerPts)).join("–");

/** Returns the explanation of the verdict on a card with these `members`. */
export function describeVerdict(members) {
  if (members.some((member) => member.exposed)) return "Hidden, but shows inside a never-mask area";
  const person = members.find((member) => member.doubt) ?? members[0];
  const hasProbability = person.by === "model" && person.probability !== null;
  const reason = person.reason ?? (hasProbability ? `${Math.round(person.probability * 100)}% likely a subject` : VERDICT_SOURCE_LABELS[person.by]);
  return [REVIEW_REASON_LABELS[person.doubt], reason].filter(Boolean).join(" · ");
}

export function describeVerification({ verification }) {
  if (!verification) return "";
  if (!verification.isCurrent) return "Something has changed since the last check. Check again.";
  const { remainingCount } = verification;
  return remainingCount ? `${formatCount(remainingCount, "face")} to look at.` : "Checked: only kept faces show.";
}
