// How the site's search ranks pages. A flag leads to its own entry, and reports come last.
var Scorer = {
  score: ([page, title, , , score]) => {
    const seeksFlag = new URLSearchParams(location.search).get("q").trim().startsWith("--");
    if (seeksFlag && title.includes("> --")) return score + 40;
    if (seeksFlag && page === "docs/commands") return score + 20;
    return page.startsWith("results/") ? score - 20 : score;
  },
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: {},
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
