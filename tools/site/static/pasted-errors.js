// Sphinx finds only pages that hold every word of a query, and a pasted error has words of its own: shapes,
// layer names, paths. So the query is also compared with KNOWN_ERRORS (see known_errors.py), and the lesson
// of the best match goes in front of whatever Sphinx finds.

// Words count as shared only in a run of at least this many. Shorter runs happen by chance.
const SHORTEST_RUN = 3;
// A run this long identifies a message, however much other text surrounds it.
const TELLING_RUN = 6;

// Paths are dropped. Every number, or list of numbers, becomes the word "0".
function wordsOf(text) {
  const withoutPaths = text.toLowerCase().replace(/[^\s"[]*[/\\][\w./\\-]+/g, " ");
  return withoutPaths.replace(/\d+(\W+\d+)*/g, " 0 ").match(/[a-z_]+|0/g) ?? [];
}

// The places in the query whose words are the message's, reading on from query[i] and message[j].
function runFrom(query, i, message, j) {
  const same = (step) => {
    const [typed, word] = [query[i + step], message[j + step]];
    if (!typed || !word) return false;
    // A selection may begin or end in the middle of a word.
    if (i + step === 0) return word.endsWith(typed);
    if (i + step === query.length - 1) return word.startsWith(typed);
    return word === typed;
  };
  const run = [];
  for (let step = 0; ; step++) {
    if (same(step)) run.push(i + step);
    // One odd word inside a run is the user's own name for something. Anything more ends the run.
    else if (run.length < 2 || !same(step + 1) || !same(step + 2)) return run;
  }
}

// How many of the query's words the message shares, or 0 if that could be chance.
function likeness(query, message) {
  const shared = new Set();
  let longestRun = 0;
  for (let i = 0; i < query.length; i++) {
    for (let j = 0; j < message.length; j++) {
      const run = runFrom(query, i, message, j);
      if (run.length < Math.min(SHORTEST_RUN, message.length)) continue;
      longestRun = Math.max(longestRun, run.length);
      run.forEach((place) => shared.add(place));
    }
  }
  const hasTellingRun = longestRun >= Math.min(TELLING_RUN, message.length);
  const isMostOfTheQuery = shared.size > query.length / 2;
  return hasTellingRun || isMostOfTheQuery ? shared.size : 0;
}

const messages = KNOWN_ERRORS.map(({ text, page }) => ({ words: wordsOf(text), page }));

// The page of the lesson that explains this text, if any does.
function lessonFor(text) {
  const query = wordsOf(text);
  const scores = messages.map((message) => likeness(query, message.words));
  const best = Math.max(...scores);
  return best > 0 ? messages[scores.indexOf(best)].page : undefined;
}

// Sphinx has no hook for adding a result, so its search is wrapped. This runs before its first search.
document.addEventListener("DOMContentLoaded", () => {
  const searchForWords = Search._performSearch;
  Search._performSearch = (query, terms, excluded, highlighted, objects) => {
    const results = searchForWords(query, terms, excluded, highlighted, objects);
    const lesson = lessonFor(query);
    if (!lesson) return results;

    // Marking every "the" and "of" of a message would cover the lesson in yellow.
    highlighted.clear();
    localStorage.removeItem("sphinx_highlight_terms");
    const title = Search._index.titles[Search._index.docnames.indexOf(lesson)];
    const others = results.filter(([page, , anchor]) => page !== lesson || anchor);
    // Sphinx shows the last result first.
    return [...others, [lesson, title, "", "explains this error", 100, "", "title"]];
  };
});
