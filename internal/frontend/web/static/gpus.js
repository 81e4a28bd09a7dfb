// Who has the GPUs?
import {h} from './dom.js';
import {address, ago, badge, bytes, card, count, duration, empty, facts, faint, few, here, link, meter, mono, number, outside, pager, stat, stats, sum, table, title} from './parts.js';

const hues = 6;

const name = (j) => [link('job', {id: j.id}, h('strong.nowrap', j.id)), j.name && h('div.faint', j.name)];
const size = (j) => h('span.nowrap', j.nodes ? `${count(j.gpus, 'GPU')} on ${count(j.nodes, 'node')}` : count(j.gpus, 'GPU'));
const reasons = (j) => h('ul', j.why.map((why) => h('li', why)));
const services = (j) => h('span.row', j.services.map((s) => (s.url ? outside(s.url, s.name) : faint(s.name))));

export function gpus(fleet) {
  const {nodes, queued, placed, ended, teams, gpus: tally, node_states: states} = fleet;
  const holders = [...new Set([...placed.items.map((j) => j.id), ...nodes.items.flatMap((n) => n.holders)])];
  const hue = (id) => `hue${holders.indexOf(id) % hues}`;
  const total = sum(Object.values(tally)), out = (tally.lost ?? 0) + (tally.draining ?? 0);
  return [
    title('GPUs'),
    stats(
      stat('In use', `${number(tally.used)} of ${number(total)}`, meter(tally.used ?? 0, total)),
      stat('Free', number(tally.free), out ? `${number(out)} more are out of service` : 'for new jobs'),
      stat('Nodes up', `${number(states.up)} of ${number(nodes.total)}`, h('span.row', ['draining', 'lost'].map((s) => states[s] && badge(s, `${number(states[s])} ${s}`)))),
      stat('Jobs placed', number(placed.total)),
      stat('Jobs waiting', number(queued.total))),
    card('Nodes', pager(nodes, 'nodes'), nodes.total ? h('div.nodes', nodes.items.map((n) => node(n, hue))) : empty('No nodes. ', mono('muster agent'), ' adds one.')),
    card('Queue', pager(queued, 'queued'), table(['#Place', 'Job', 'Team', 'Tier', 'Asks for', '#Waited', 'Why it waits'], queued.items.map((j) => [
      j.position, name(j), j.team, h('span.nowrap', `${j.tier}, ${j.priority}`), size(j), duration(Date.now() - j.submitted_ms), reasons(j),
    ]), 'No job is waiting.')),
    card('Placed', pager(placed, 'placed'), table(['Job', 'State', 'Team', 'Tier', 'Holds', 'Started', 'Services'], placed.items.map((j) => [
      h('div.holder', h(`span.gpu.${hue(j.id)}`), h('div', name(j))), badge(j.state), j.team, j.tier, size(j), j.started_ms > 0 && ago(j.started_ms), services(j),
    ]), 'No job is running.')),
    h('div.columns',
      ended.total > 0 && card('Ended', pager(ended, 'ended'), table(['Job', 'State', 'When', 'Why'], ended.items.map((j) => [name(j), badge(j.state), ago(j.ended_ms), j.reason]))),
      teams.length > 0 && card('Teams', '', table(['Team', '#GPUs in use', '#Cap'], teams.map((t) => [t.name, number(t.gpus_in_use), t.gpu_cap ?? 'none'])))),
  ];
}

function node(n, hue) {
  const jobs = [...new Set(n.holders.filter(Boolean))];
  // GPUs that are neither free nor a visible job's are another team's.
  const others = n.state === 'lost' ? 0 : n.holders.filter((id) => !id).length - n.free;
  let unmarked = others;
  const slot = (id, i) => {
    if (id) return h(`a.gpu.${hue(id)}`, {href: address('job', {id}), title: `GPU ${i}: ${id}`});
    return unmarked-- > 0 ? h('span.gpu.other', {title: 'another team’s'}) : h('span.gpu', {title: n.state === 'up' ? 'free' : n.state});
  };
  const users = [...jobs, others > 0 && 'other teams'].filter(Boolean).join(', ');
  return h(`div.node.${n.state}`,
    h('div.name', h('strong', n.name), n.state === 'up' ? faint(n.model) : badge(n.state)),
    h('div.slots', n.holders.length ? n.holders.map(slot) : faint('no GPUs')),
    h('div.faint', [n.reason, users].filter(Boolean).join(' · ') || (n.state === 'lost' ? 'its agent is gone' : 'idle')));
}

export function job(j) {
  return [
    title(j.id, badge(j.state), faint(j.name)),
    j.why.length > 0 && h('div.callout.warn', h('strong', `Number ${j.position} in the queue`), reasons(j)),
    j.reason && h(`p.callout.${j.state === 'failed' ? 'bad' : 'warn'}`, j.reason),
    h('div.columns',
      card('Job', '', facts({
        Size: size(j), Queue: `team ${j.team}, tier ${j.tier}, priority ${j.priority}`, Owner: j.owner, Experiment: j.experiment, Description: j.description,
        Attempt: j.attempt || '', Submitted: ago(j.submitted_ms), Started: j.started_ms > 0 && ago(j.started_ms), Ended: j.ended_ms > 0 && ago(j.ended_ms),
        Command: h('pre.lines', j.command),
      })),
      j.tasks.total > 0 && h('div',
        card('Nodes', pager(j.tasks, 'tasks'), table(['Node', 'State', 'GPUs', 'Note', ''], j.tasks.items.map((t) => [
          h('strong', t.node), t.exit_code ? badge('failed', `exited with ${t.exit_code}`) : badge(t.state), t.gpus.join(', '), t.note,
          h('a.nowrap', {href: here({node: t.node, log: ''})}, 'Logs'),
        ]))),
        j.services.length > 0 && card('Services', '', table(['Service', 'Node', 'Address'], j.services.map((s) => [
          s.name, s.node, s.failure || mono(s.url ? outside(s.url, s.url) : s.address),
        ]))))),
    j.log && log(j.log),
    j.history.length > 0 && card('Attempts that have ended', '', table(['#Attempt', 'Nodes', 'When', 'Why'], j.history.map((a) => [
      a.number, few(a.nodes, a.count), ago(a.ended_ms), a.reason || 'succeeded',
    ]))),
  ];
}

// asSeen drops colours, and the states of a progress bar that a terminal would have drawn over.
const asSeen = (text) => text.replace(/\x1b\[[\d;]*[mK]/g, '').split('\n').map((line) => line.split('\r').findLast(Boolean) ?? '').join('\n');

function log({node: on, files, file, text, bytes: length, cut, error}) {
  const label = (path) => path.replace(/\.txt$/, '').replace('std_log_process_', 'rank ').replace('std_log', 'node').replace('service_', '');
  const tabs = files.map((path) => h('a.button', {href: here({log: path}), 'aria-current': path === file && 'true'}, label(path)));
  return card(`Logs on ${on}`, [cut && `the end of ${bytes(length)}`, tabs],
    error ? empty(error) : text ? h('div.log', {tabindex: 0}, h('pre', asSeen(text))) : empty('Nothing has been printed.'));
}
