// Is the cluster healthy? Members report running totals, and rates come from the differences between polls.
import {canvas, h} from './dom.js';
import {badge, bytes, card, count, faint, meter, mono, number, outside, stat, stats, sum, table, title} from './parts.js';

const keptMs = 300_000;
const recentMs = 10_000;
// After a longer gap, as in a hidden tab, the totals no longer say when the calls came.
const longestGapMs = 15_000;
const kinds = ['reads', 'writes', 'renewals'];

let last;
let intervals = [];

export function sample({members}) {
  const now = {at: performance.now(), calls: new Map(members.filter((m) => m.calls).map((m) => [m.id, m.calls]))};
  if (last && now.at - last.at < longestGapMs) {
    const calls = new Map();
    for (const [id, totals] of now.calls) {
      if (!last.calls.has(id)) continue;
      const fresh = kinds.map((kind) => totals[kind].map((n, i) => n - last.calls.get(id)[kind][i]));
      if (fresh.flat().every((n) => n >= 0)) calls.set(id, fresh); // or else the member has restarted
    }
    intervals = [...intervals.filter(({to}) => now.at - to < keptMs), {from: last.at, to: now.at, calls}];
  }
  last = now;
}

// measure sums some intervals, for one member and one kind or for all.
function measure(over, bounds, {id, kind} = {}) {
  const series = over.flatMap(({calls}) => (id ? [calls.get(id) ?? []] : [...calls.values()]))
    .flatMap((byKind) => byKind.filter((_, i) => !kind || kinds[i] === kind));
  const buckets = [...bounds, Infinity].map((_, i) => sum(series.map((counts) => counts[i])));
  const calls = sum(buckets), seconds = sum(over.map(({from, to}) => to - from)) / 1000;
  const quantile = (q) => {
    let left = q * calls, i = 0;
    while (left > buckets[i]) left -= buckets[i++];
    const low = bounds[i - 1] ?? 0;
    return calls ? low + ((bounds[i] ?? low) - low) * (left / buckets[i]) : undefined;
  };
  return {rate: seconds ? calls / seconds : undefined, p50: quantile(0.5), p99: quantile(0.99)};
}

const rate = (n) => (n === undefined ? '–' : n < 10 ? String(+n.toFixed(1)) : number(n));
const latency = (s) => (s === undefined ? '–' : s < 1 ? `${+(s * 1000).toPrecision(2)} ms` : `${+s.toPrecision(2)} s`);

export function health({trouble, alarms, members}) {
  if (trouble || !members.some((m) => m.leader)) return 'no_quorum';
  if (alarms.length) return 'alarmed';
  return members.every((m) => m.reachable) ? 'healthy' : 'degraded';
}

export function cluster(data) {
  const {members, bounds} = data;
  const recent = intervals.filter(({to}) => last.at - to < recentMs), all = measure(recent, bounds);
  const reached = members.filter((m) => m.reachable), voters = members.filter((m) => !m.learner);
  const spare = voters.filter((m) => m.reachable).length - Math.floor(voters.length / 2) - 1;
  const lines = (value) => kinds.map((kind) => intervals.map((interval) => measure([interval], bounds, {kind})[value]));
  const legend = (text) => kinds.map((kind) => h(`span.series.${kind}`, `${kind} `, h('b', text(measure(recent, bounds, {kind})))));
  return [
    title('Cluster', badge(health(data)), faint(`muster ${data.version} · `, mono(data.id))),
    data.alarms.map((alarm) => h('p.callout.bad', h('strong', 'Alarm '), alarm)),
    stats(
      stat('Members', `${reached.length} of ${members.length}`, spare < 0 ? 'too few for a quorum' : spare ? `can lose ${spare} more` : 'none to spare'),
      stat('Leader', members.find((m) => m.leader)?.name ?? 'none', `term ${number(data.term)}`),
      stat('Requests a second', rate(all.rate), 'on all members'),
      stat('Latency, p99', latency(all.p99), `median ${latency(all.p50)}`),
      stat('Keys', number(data.keys), `${count(data.leases, 'lease')} · revision ${number(data.revision)}`),
      stat('Store', bytes(data.used_bytes), data.quota_bytes ? [meter(data.used_bytes, data.quota_bytes), ` of ${bytes(data.quota_bytes)}`] : 'no quota')),
    card('Members', '', table(['Name', 'Role', 'Address', '#Applied', '#Lag', '#Requests/s', '#Median', '#p99'], members.map((m) => {
      const own = measure(recent, bounds, {id: m.id});
      return [
        [h('strong', m.name || m.id), m.self && faint(' serves this page')],
        badge(!m.reachable ? 'unreachable' : m.leader ? 'leader' : m.learner ? 'learner' : 'follower'),
        m.urls.length > 0 && mono(outside(`${m.urls[0]}/ui/`, m.urls[0], {})),
        ...(m.reachable ? [number(m.applied), number(m.lag), rate(own.rate), latency(own.p50), latency(own.p99)] : Array(5).fill('–')),
      ];
    }))),
    h('div.columns',
      card('Requests a second', legend((m) => rate(m.rate)), chart('Requests a second, by kind', lines('rate'), rate, 1)),
      card('Latency, p99', legend((m) => latency(m.p99)), chart('Latency, by kind', lines('p99'), latency, 0.001))),
  ];
}

function chart(label, lines, format, least) {
  const height = 190, left = 58, top = 8, bottom = height - 22;
  const peak = Math.max(least, ...lines.flat().filter(Boolean)), decade = 10 ** Math.floor(Math.log10(peak));
  const ceiling = decade * [1, 2, 4, 6, 8, 10].find((step) => step * decade >= peak * 0.9999);
  const age = last.at - (intervals[0]?.to ?? last.at), spanMs = [30_000, 60_000, 120_000].find((span) => span >= age) ?? keptMs;
  const paint = (context, width, colour) => {
    const x = (at) => width - 4 - ((last.at - at) / spanMs) * (width - 4 - left);
    const y = (value) => bottom - (value / ceiling) * (bottom - top);
    context.textAlign = 'right';
    for (const value of [0, ceiling / 2, ceiling]) {
      context.fillStyle = colour('line');
      context.fillRect(left, Math.round(y(value)), width - left, 1);
      context.fillStyle = colour('faint');
      context.fillText(format(value), left - 8, y(value) + 4);
    }
    context.fillText('now', width, height - 4);
    context.textAlign = 'left';
    context.fillText(`${spanMs / 1000}s ago`, left, height - 4);
    Object.assign(context, {lineWidth: 2, lineJoin: 'round', lineCap: 'round'});
    lines.forEach((values, line) => {
      context.strokeStyle = colour(kinds[line]);
      context.setLineDash([[7, 5], [], [0.1, 5]][line]);
      context.beginPath();
      values.forEach((value, i) => {
        if (value === undefined) return;
        if (values[i - 1] === undefined || intervals[i - 1].to !== intervals[i].from) context.moveTo(x(intervals[i].to) - 1, y(value));
        context.lineTo(x(intervals[i].to), y(value));
      });
      context.stroke();
    });
  };
  return h('div.pad', canvas(label, {layout: () => height, paint}));
}
