// An empty end is open. A group without a value is within no ends.
const within = (value, low, high) =>
  (!low && !high) || (value !== "" && (!low || +value >= +low) && (!high || +value <= +high));

setUpList({
  noun: "groups",
  matches: (group, chosen) =>
    (!chosen.task || group.task === chosen.task) &&
    within(group.step, chosen["step-from"], chosen["step-to"]) &&
    within(group.spread, chosen["spread-from"], chosen["spread-to"]),
});
