// Why is my job not starting?
import {h} from './dom.js';
import {byNode, grid, span, states, swatch} from './grid.js';
import {badge, card, count, duration, empty, faint, few, link, meter, mono, number, pager, prefixForm, stat, stats, sum, table, title} from './parts.js';

const leastSilenceMs = 5000;
const maxSuspects = 12;

const wanted = (r) => (r.min_nodes === r.max_nodes ? number(r.min_nodes) : `${number(r.min_nodes)}–${number(r.max_nodes)}`);
const present = (r) => (r.state === 'forming' ? r.waiting_nodes : r.round_nodes);

export function runs({runs: list, unlisted}) {
  const rows = list.items.map((r) => [
    link('run', {prefix: r.prefix, id: r.id}, r.prefix && faint(`${r.prefix}/`), h('strong', r.id)),
    badge(r.state), duration(r.state_ms),
    r.outcome || h('span.nowrap', meter(present(r), r.min_nodes), ` ${number(present(r))} of ${wanted(r)}`),
    r.world_size ? number(r.world_size) : '–', r.round || '–', `${r.restarts} of ${r.max_restarts}`,
  ]);
  return [
    title('Runs', prefixForm('Below a prefix')),
    card(count(list.total, 'run'), pager(list, 'skip'),
      table(['Run', 'State', 'For', 'Nodes', '#Ranks', '#Round', '#Restarts'], rows, ['No runs here. ', mono('muster run'), ' and torchrun start them.']),
      unlisted > 0 && empty(`${number(unlisted)} more are not listed. Give a prefix.`)),
  ];
}

export function run(r) {
  let total = 0;
  const seats = r.seats.map((seat, node) => ({...seat, node, first: (total += seat.ranks) - seat.ranks}));
  const ranksIn = (state) => sum(seats.filter((seat) => seat.state === state).map((seat) => seat.ranks));
  const shown = states.filter((state) => ranksIn(state) || !['blocked', 'finished'].includes(state));
  const legend = shown.map((state) => h('span.key', swatch(state), h('b', number(ranksIn(state))), ` ${state}`));
  const suspects = suspectsAmong(seats);
  return [
    title([r.prefix && faint(`${r.prefix}/`), r.id], badge(r.state), faint(`for ${duration(r.state_ms)}`)),
    r.outcome && h('p.callout.bad', r.outcome),
    r.awaited && h('p.callout.warn', r.awaited),
    stats(
      stat('Nodes', `${number(present(r))} of ${wanted(r)}`, r.state === 'forming' ? 'have joined' : 'in the round'),
      stat('Ranks', number(total || r.world_size), r.state === 'forming' ? 'expected' : 'the world size'),
      stat('Round', r.state === 'forming' ? r.round + 1 : r.round, r.namespace ? link('keys', {prefix: `${r.namespace}/`}, 'Browse its keys') : r.state),
      stat('Restarts', `${r.restarts} of ${r.max_restarts}`, 'spent')),
    seats.length > 0 && card(byNode(seats) ? 'Ranks, a cell for each node' : 'Ranks', legend,
      h('div.pad', grid(seats, shown.map((state) => `${ranksIn(state)} ranks ${state}`).join(', ')))),
    h('div.columns',
      suspects.length > 0 && card('Where to look', suspects.length > maxSuspects && `the first ${maxSuspects} of ${number(suspects.length)}`,
        table(['Ranks', 'Node', 'Host', 'Why'], suspects.slice(0, maxSuspects).map((s) => [
          h('span.mono.nowrap', span(s.first, s.ranks)), h('span.mono.nowrap', span(s.node, s.nodes)), s.host ?? faint('not seen'), s.why]))),
      r.blocked.length > 0 && card('Blocked on', r.blocked_on > r.blocked.length && `the oldest ${r.blocked.length} of ${count(r.blocked_on, 'key')}`,
        table(['Key', '#For', '#Waits', 'Hosts'], r.blocked.map((b) => [mono(b.key), duration(b.blocked_ms), number(b.waits), h('div.wrap', few(b.hosts, b.host_count))])))),
    r.bench.length > 0 && card('Not in the round', count(r.bench_total, 'node'), table(['Host', 'Address', 'Role', 'Why'],
      r.bench.map((n) => [n.host, mono(n.address), badge(n.lost ? 'lost' : n.role), n.reason]))),
    card('Earlier rounds', '', table(['#Round', '#Nodes', '#Lasted', 'Ended because'], r.history.map((e) => [
      e.round, number(e.nodes), duration(e.lasted_ms),
      [e.summary, e.failures[0]?.last_lines && h('pre.lines', e.failures[0].last_lines)],
    ]), 'No round has ended.')),
  ];
}

// suspectsAmong lists the nodes that may be holding the run up, the likeliest first. Unseen neighbours share a row.
function suspectsAmong(seats) {
  const mostWait = sum(seats.map((seat) => seat.waits ?? 0)) > sum(seats.map((seat) => seat.ranks)) / 2;
  // How often nodes renew is the run's own choice, so silence is measured against the others'.
  const silences = seats.filter((seat) => seat.host).map((seat) => seat.silent_ms ?? 0).sort((a, b) => a - b);
  const silentMs = Math.max(leastSilenceMs, 4 * silences[Math.floor((silences.length - 1) / 2)]);
  const found = [];
  for (const seat of seats) {
    const previous = found.at(-1), idle = seat.ranks - (seat.waits ?? 0);
    const add = (order, why) => found.push({...seat, nodes: 1, order, why});
    if (!seat.host && previous && !previous.host && previous.node + previous.nodes === seat.node) {
      previous.nodes++;
      previous.ranks += seat.ranks;
    } else if (seat.state === 'lost') add(0, badge('lost', 'its lease has ended'));
    else if (seat.state === 'awaited') add(1, badge('awaited', seat.host ? 'not back yet' : 'has not joined'));
    else if (seat.state === 'finished') continue;
    else if (seat.silent_ms > silentMs) add(2, badge('silent', `silent for ${duration(seat.silent_ms)}`));
    else if (mostWait && idle > 0) add(3, `${idle} of its ${count(seat.ranks, 'rank')} not waiting with the rest`);
  }
  return found.sort((a, b) => a.order - b.order);
}
