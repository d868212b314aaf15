// Whether the model runs at these sizes, which requirement says no, and what would mend it.

const FEW = 3;
const NEIGHBOURS = Array.from({ length: 32 }, (_, at) => BigInt(at + 1));

// For each symbol, the nearest size among a few likely ones at which the model runs.
function remedies(point) {
  const gaps = point.broken.flatMap(({ relations }) => relations.map(([, gap]) => point.value(gap) ?? 0n));
  const steps = [...new Set([...NEIGHBOURS, ...gaps.map((gap) => larger(gap, -gap))])].sort(compare);
  const found = [];
  for (const symbol of point.model.symbols) {
    const now = point.sizes.get(symbol.name);
    const size = steps
      .flatMap((step) => [now - step, now + step])
      .find((size) => size > 0n && size <= LARGEST_SIZE && point.with(symbol.name, size).valid);
    if (size !== undefined && found.push({ ...symbol, size }) === FEW) break;
  }
  return found;
}

function verdict(point) {
  const doubtful = point.requirements.filter(({ holds }) => !holds).slice(0, FEW);
  if (point.valid && doubtful.length) {
    const lines = doubtful.map(({ text, branch }) => html("p", {}, `In ${branch}, it needs ${text}`));
    return html(
      "div",
      { class: "notice warning" },
      html("b", {}, "The model cannot run if the data takes these branches. "),
      ...lines,
    );
  }
  if (point.valid) {
    const text = point.requirements.length
      ? "These sizes meet the requirements."
      : "No requirement on the sizes is known.";
    return html("p", { class: "notice fine" }, text);
  }
  const zeros = point.zeros.map((name) => `${name}=0`).join(",");
  if (!point.covered) {
    const advice = ["Write a report with ", html("code", {}, `--at ${zeros}`), " to see them."];
    return html(
      "p",
      { class: "notice warning" },
      html("b", {}, "This page does not cover these zeros together. "),
      ...advice,
    );
  }
  const reasons = point.refusal
    ? [point.refusal]
    : point.broken.slice(0, FEW).map(({ text, node }) => `${node} needs ${text}`);
  const lines = reasons.map((reason) => html("p", {}, reason));
  return html("div", { class: "notice broken" }, html("b", {}, "The model cannot run at these sizes. "), ...lines);
}

function requirementItem({ text, node, branch, holds }) {
  const [kind, mark, word] = holds ? ["met", "✓", "Met"] : [branch ? "doubtful" : "unmet", "✗", "Not met"];
  const where = branch ? `Only in ${branch} · ${node}` : node;
  return html(
    "li",
    { class: kind },
    html("span", { role: "img", "aria-label": word }, mark),
    html("code", {}, text),
    html("span", { class: "quiet", title: where }, where),
  );
}

function statusView(model, page) {
  byId("status").tabIndex = -1;
  byId("requirement-list").open = page.point.requirements.length <= FEW;

  function remedy({ name, label, size }) {
    return button(`Set ${label} to ${exact(size)}`, () => {
      page.resize(name, size);
      byId("status").focus();
    });
  }

  return (point) => {
    document.body.classList.toggle("invalid", !point.valid);
    say(byId("status"), verdict(point));
    byId("remedies").replaceChildren(...(point.valid ? [] : remedies(point).map(remedy)));
    byId("requirements").replaceChildren(...point.requirements.map(requirementItem));
    byId("requirement-list").hidden = point.refusal !== null || !point.covered || point.requirements.length === 0;
  };
}
