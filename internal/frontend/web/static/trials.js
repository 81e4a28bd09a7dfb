// What is alive in my trial?
import {h} from './dom.js';
import {ago, badge, card, count, empty, faint, link, mono, number, pager, prefixForm, stat, stats, table, title} from './parts.js';

const words = {live: 'live', lost: 'lost', unleased: 'with no lease'};

function tally(counts) {
  const badges = Object.keys(words).filter((state) => counts[state]).map((state) => badge(state, `${number(counts[state])} ${words[state]}`));
  return badges.length ? h('span.row', badges) : faint('none');
}

const liveness = (entry) => h('span.row', badge(entry.liveness, entry.liveness === 'unleased' ? 'no lease, may be stale' : entry.liveness), entry.lost_at && faint(ago(entry.lost_at)));
const status = (entry) => (entry ? badge(entry.liveness === 'lost' ? 'lost' : entry.value, entry.value) : '');

export function trials({trials: list, partial}) {
  return [
    title('Trials', prefixForm('USER or USER/EXPERIMENT')),
    card(count(list.total, 'trial'), pager(list, 'skip'),
      table(['Trial', 'Status', 'Workers', 'Generation servers'],
        list.items.map((t) => [link('trial', {name: t.name}, h('strong', t.name)), status(t.status), tally(t.workers), tally(t.servers)]),
        ['No trials here. They are the keys below ', mono('USER/EXPERIMENT/TRIAL'), '.']),
      partial && empty('There are too many keys to search them all. Give a user or an experiment.')),
  ];
}

export function trial(t) {
  const alive = (label, counts, total) => stat(label, `${number(counts.live)} of ${number(total)}`, counts.lost || counts.unleased ? tally({...counts, live: 0}) : 'none lost');
  const entries = (list) => list.items.map((entry) => [entry.name, mono(entry.value), liveness(entry)]);
  return [
    title(t.name, status(t.status), link('keys', {prefix: `${t.name}/`}, 'Browse its keys')),
    stats(
      alive('Workers known to be alive', t.workers, t.worker_list.total),
      alive('Generation servers known to be alive', t.servers, t.server_list.total),
      t.weight_update && stat('Weights on disk', t.weight_update.name, 'the newest version'),
      t.training_samples && stat('Training samples', t.training_samples.value),
      t.model_versions.map((entry) => stat('Model version', entry.value, entry.name)),
      stat('Other keys', number(t.other_keys))),
    card('Workers', pager(t.worker_list, 'workers'), table(['Worker', 'Status', 'Address', 'Lease'], t.worker_list.items.map((w) => [
      h('strong', w.name), w.liveness === 'lost' ? faint(w.last_status && `was ${w.last_status}`) : w.status, mono(w.address), liveness(w),
    ]), 'No worker has registered.')),
    card('Generation servers', pager(t.server_list, 'servers'), table(['Server', 'Address', 'Lease'], entries(t.server_list), 'No server has registered.')),
    t.other_lost.total > 0 && card('Other lost keys', pager(t.other_lost, 'lost'), table(['Key', 'Last value', 'Lease'], entries(t.other_lost))),
  ];
}
