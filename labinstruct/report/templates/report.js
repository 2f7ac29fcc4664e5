const textOf = (id) => document.getElementById(id).selectedOptions[0].text;

function showQuestions(card, dimension) {
  const rows = [...card.querySelectorAll("[data-dimension]")];
  for (const row of rows) row.hidden = Boolean(dimension) && row.dataset.dimension !== dimension;
  const hidden = rows.filter((row) => row.hidden).length;
  const notice = card.querySelector(".other-questions");
  notice.hidden = !hidden;
  notice.querySelector("span").textContent = `Questions on other dimensions are hidden: ${hidden} of ${rows.length}.`;
  notice.querySelector("button").onclick = () => showQuestions(card, "");
}

setUpList({
  noun: "tasks",
  prepare: (card, { dimension }) => showQuestions(card, dimension),
  matches(task, { discipline, dimension, cause, model }) {
    if (discipline && task.discipline !== discipline) return false;
    if (!dimension && !cause) return true;
    return JSON.parse(task.videos).some(
      ([whose, causes, missed]) =>
        (!model || whose === model) && (!cause || causes.includes(cause)) && (!dimension || missed.includes(dimension)),
    );
  },
  describe({ dimension, cause, model }) {
    const conditions = [];
    if (dimension) conditions.push(`missed a question on ${textOf("dimension")}`);
    if (cause) conditions.push(`has the cause “${textOf("cause")}”`);
    if (!conditions.length) return "";
    const whose = model ? `a video of ${model}` : model === "" ? "a video of any model" : "a video";
    return `where ${whose} ${conditions.join(" and ")}`;
  },
});
