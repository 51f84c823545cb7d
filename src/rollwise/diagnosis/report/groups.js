const PAGE_SIZE = 20;

function textBlock(className, heading, text, error) {
  const body = text.trim() ? element("pre", "", text) : element("div", "note", "(blank)");
  return element("div", `passage ${className}`, element("div", "note", heading), body, error && element("pre", "error", error));
}

const thumbnail = (src) => Object.assign(element("img", "thumbnail"), { src, alt: "an image of the prompt" });

function promptBlock(heading, text, thumbnails) {
  const view = textBlock("", heading, text);
  view.firstChild.after(...thumbnails.map(thumbnail));
  return view;
}

function episodeView({ numbers, parts, length, stop, fate, text, error, extras }, supervised) {
  const labels = [...Object.entries(numbers), ...Object.entries(parts)].map(([name, value]) => `${name} ${value}`);
  const heading = supervised ? ["completion", `${length} tokens`] : [...labels, `${length} tokens`, words(stop), words(fate)];
  const view = textBlock(numbers.advantage > 0 ? "up" : numbers.advantage < 0 ? "down" : "", heading.join(" · "), text, error);
  view.append(...Object.entries(extras).map(([name, logged]) => textBlock("", name, logged)));
  return view;
}

function groupView(group, open) {
  const scores = group.episodes.map((episode) => episode.numbers.score).filter((score) => score !== undefined);
  const mean = scores.length && `mean ${(scores.reduce((sum, score) => sum + score) / scores.length).toFixed(2)}`;
  const summary = element(
    "summary",
    "",
    comparing && runName(group.run),
    element("strong", "", `step ${group.step}`),
    badge(group.fate),
    mean && element("span", "note", mean),
    ...group.thumbnails.slice(0, 1).map(thumbnail),
    element("span", "opening", group.prompt.split(/^user: /m).at(-1).slice(0, 200)),
  );
  const prompt = promptBlock(`prompt (${group.place})`, group.prompt, group.thumbnails);
  const answer = group.answer && textBlock("", "reference answer", group.answer);
  const episodes = group.episodes.map((episode) => episodeView(episode, group.run.supervised));
  const view = element("details", "card", summary, prompt, answer, ...episodes);
  view.open = open;
  return view;
}

function showGroups() {
  const groups = report.runs.flatMap((run, index) => run.groups.map((group) => ({ ...group, run, index })));
  groups.sort((a, b) => b.taught - a.taught || b.step - a.step);
  for (const group of groups) {
    const texts = [group.prompt, group.answer, ...group.episodes.flatMap(({ text, error, extras }) => [text, error, ...Object.values(extras)])];
    group.searched = texts.join("\n").toLowerCase();
    group.fates = [group.fate, ...group.episodes.map((episode) => episode.fate)];
  }
  const [search, run, step, fate] = ["search", "run", "step", "fate"].map(byId);
  run.append(...report.runs.map(({ name }, index) => new Option(name, index)));
  run.hidden = !comparing;
  step.append(...[...new Set(groups.map((group) => group.step))].map((each) => new Option(`step ${each}`, each)));
  fate.append(...Object.keys(FATE_COLOURS).map((each) => new Option(words(each), each)));
  const unit = report.runs.every((each) => each.supervised) ? "rows" : "groups";
  if (unit === "rows") byId("groups-title").textContent = "Training rows";
  fate.hidden = unit === "rows";
  const sampled = report.runs.some((each) => each.sampled);
  const more = sampled ? " This page holds a sample; rollwise show --search reads them all." : "";

  let notYetShown = [];
  function showMore() {
    const first = !byId("groups").children.length;
    byId("groups").append(...notYetShown.splice(0, PAGE_SIZE).map((group, index) => groupView(group, first && !index)));
    byId("more").hidden = !notYetShown.length;
  }
  function filter() {
    const text = search.value.toLowerCase();
    notYetShown = groups.filter(
      (group) =>
        group.searched.includes(text) &&
        (!run.value || group.index === Number(run.value)) &&
        (!step.value || group.step === Number(step.value)) &&
        (!fate.value || group.fates.includes(fate.value)),
    );
    byId("count").textContent = `${notYetShown.length} of ${groups.length} ${unit}.${unit === "groups" ? " Those with a gradient come first." : ""}${more}`;
    byId("groups").replaceChildren();
    showMore();
  }
  for (const control of [search, run, step, fate]) control.addEventListener("input", filter);
  byId("more").addEventListener("click", showMore);
  filter();
}
