function answerView({ step, prompt, text, score, thumbnails }) {
  const heading = [`step ${step}`, score !== null && `score ${Number(score.toPrecision(3))}`].filter(Boolean).join(" · ");
  return element("div", "side", promptBlock("prompt", prompt, thumbnails), textBlock("", heading, text));
}

function phrasesView({ early_steps, late_steps, phrases }) {
  if (!phrases.length) return element("p", "note", "No phrase grew by more than chance explains.");
  const span = ([first, last]) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
  const percent = (share) => element("td", "", `${Math.round(100 * share)}%`);
  const header = ["phrases that grew most", span(early_steps), span(late_steps)].map((text) => element("th", "", text));
  const rows = phrases.map(({ text, early, late }) => element("tr", "", element("td", "", element("code", "", text)), percent(early), percent(late)));
  return element("div", "card scrolls", element("table", "", element("tr", "", ...header), ...rows));
}

function showChanges() {
  for (const run of report.runs.filter((each) => each.changes)) {
    const pairs = run.changes.pairs.map(({ early, late }) => element("div", "card pair", answerView(early), answerView(late)));
    byId("changes").append(...(comparing ? [element("h3", "", runName(run))] : []), phrasesView(run.changes), ...pairs);
  }
  byId("changes").parentElement.hidden = !byId("changes").children.length;
}
