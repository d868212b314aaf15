// Scales and axes. A scale has `ticks`, and `at`, which places a value between 0 and 1.

const MARGIN = { left: 58, right: 16, top: 12, bottom: 22 };

function linearScale(top, most, inBytes = false) {
  const rough = Math.max(top / most, 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = inBytes ? 2 ** Math.ceil(Math.log2(rough)) : decade * [1, 2, 5, 10].find((n) => n * decade >= rough);
  const ticks = Array.from({ length: Math.floor(top / step) + 1 }, (_, at) => at * step);
  return { ticks, at: (value) => value / (top || 1) };
}

function logScale(least, greatest, most, base) {
  const log = (value) => Math.log2(value) / Math.log2(base);
  const low = Math.floor(log(least));
  const high = Math.max(Math.ceil(log(greatest)), low + 1);
  const step = Math.ceil((high - low) / most);
  const ticks = Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, at) => base ** (low + at * step));
  return { ticks, at: (value) => (log(value) - low) / (high - low) };
}

// The frame of a chart, and the functions that turn values into its pixels.
function chart(width, height, across, up, inBytes) {
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (value) => left + across.at(value) * (right - left);
  const y = (value) => bottom - up.at(value) * (bottom - MARGIN.top);
  const acrossLabel = (tick) => (tick < 1e5 ? exact(tick) : tickLabel(tick, false));
  const element = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, height, "aria-hidden": true },
    ...up.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tickLabel(tick, inBytes)),
    ]),
    ...across.ticks.map((tick) =>
      svg("text", { x: x(tick), y: height - 5, "text-anchor": "middle" }, acrossLabel(tick)),
    ),
  );
  return { element, x, y };
}
