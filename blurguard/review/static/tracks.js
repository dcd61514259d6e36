// Track interpolation and time ranges. A track is an array of keyframes [time, x1, y1, x2, y2];
// a range is an inclusive [start, end].

export const containsTime = ([start, end], time) => start <= time && time <= end;

/** Returns the box at `time`, or null if `time` is more than `tolerance` outside the track. */
export function interpolateBox(track, time, tolerance = 0) {
  if (!containsTime([track[0][0] - tolerance, track.at(-1)[0] + tolerance], time)) return null;
  const nextIndex = track.findIndex((keyframe) => keyframe[0] >= time);
  const [previous, next] = [track.at(nextIndex > 0 ? nextIndex - 1 : nextIndex), track.at(nextIndex)];
  const fraction = previous === next ? 0 : (time - previous[0]) / (next[0] - previous[0]);
  return [1, 2, 3, 4].map((column) => previous[column] + (next[column] - previous[column]) * fraction);
}

/** Returns `ranges` sorted, with those that are at most `maxGap` apart merged. */
export function mergeRanges(ranges, maxGap) {
  const mergedRanges = [];
  for (const [start, end] of [...ranges].sort((a, b) => a[0] - b[0])) {
    const lastRange = mergedRanges.at(-1);
    if (lastRange && start - lastRange[1] <= maxGap) lastRange[1] = Math.max(lastRange[1], end);
    else mergedRanges.push([start, end]);
  }
  return mergedRanges;
}
