// Unpacks the data, and shows the view that the address names.

async function unpack() {
  const letters = atob(document.getElementById("data").textContent);
  const packed = new Uint8Array(letters.length);
  for (let at = 0; at < letters.length; at++) packed[at] = letters.charCodeAt(at);
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The views that have something to show: the name in the address, the tab's words, and the function that draws it.
function viewsOf(data) {
  const failed = sum(data.scores ?? [], (scores) => scores.overall.failed);
  const views = [
    ["overview", "Overview", data.scores ? runOverview : sourceOverview],
    data.scores && ["failures", failed ? `Failures (${whole(failed)})` : "Failures", failuresView],
    data.scores && ["kernels", "Kernels", kernelsView],
    data.scores && ["tuning", "Tune next", tuningView],
    data.rows.some(isOnRoofline) && ["roofline", "Roofline", rooflineView],
    data.changes && ["changes", `Changes (${whole(data.changes.rows.length)})`, changesView],
    ["cases", "Cases", casesView],
    ["case", null, caseView],
  ];
  return views.filter(Boolean);
}

unpack().then((data) => {
  data.rows = rowsOf(data);
  const [views, main] = [viewsOf(data), document.querySelector("main")];
  document.querySelector("h1").textContent = data.title;

  function show() {
    const [name, words, draw] = views.find(([name]) => name === chosen("view")) ?? views[0];
    const tabs = views.filter(([, words]) => words).map(([view, words]) => Object.assign(link({ view }, words), { ariaCurrent: view === name ? "page" : null }));
    document.title = `opgauge: ${data.title}: ${words ?? "Case"}`;
    document.querySelector("nav").replaceChildren(...tabs);
    main.replaceChildren(...present([draw(data)]));
    main.dataset.view = name;
  }

  show();
  addEventListener("hashchange", () => {
    show();
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  });
});
