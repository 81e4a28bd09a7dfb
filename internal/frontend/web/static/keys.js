// What is under this prefix? Keys come, and go back, with Go's escapes for what is not plain text.
import {h} from './dom.js';
import {badge, bytes, card, count, duration, empty, faint, here, link, meter, mono, number, prefixForm, route, stat, stats, step, table, title} from './parts.js';

const folderOf = (path) => path.slice(0, path.lastIndexOf('/') + 1);

function crumbs(path) {
  let prefix = '';
  return h('span.crumbs.mono', link('keys', {}, 'all keys'), (path.match(/[^/]*\/|[^/]+/g) ?? []).slice(0, 64).map((part) => link('keys', {prefix: (prefix += part)}, part)));
}

const lease = ({id, ttl_ms: ttl, remaining_ms: left}) => h('span.nowrap', {title: `lease ${id}`}, meter(left, ttl), ` ${duration(left)} of ${duration(ttl)}`);

export function keys({entries, total, next}) {
  const {prefix = '', from} = route().query;
  const rows = entries.map((e) => {
    const name = e.key.startsWith(folderOf(prefix)) ? e.key.slice(folderOf(prefix).length) : e.key;
    const label = name || faint('(the prefix itself)');
    if (e.below) return [mono(e.long ? label : link('keys', {prefix: e.key}, h('strong', label))), faint(count(e.below, 'key')), '', '', ''];
    return [
      mono(e.long ? label : link('key', {key: e.key}, label)), h('div.preview', e.binary && badge('binary'), mono(e.value)),
      bytes(e.bytes), number(e.modified), e.lease ? lease(e.lease) : faint('none'),
    ];
  });
  const paging = (from || next) && h('span.pager', step('First', from && here({from: ''})), step('Next', next && here({from: next})));
  return [
    title('Keys', prefixForm('Keys that begin with…')),
    card(crumbs(prefix), [count(total, 'key'), paging], table(['Key', 'Value', '#Size', '#Revision', 'Lease'], rows, 'No keys that you may read begin with this.')),
  ];
}

export function key(k) {
  return [
    title(mono(k.key)),
    stats(
      stat('Size', bytes(k.bytes), k.binary ? 'binary' : 'text'),
      stat('Version', number(k.version), `created at revision ${number(k.created)}`),
      stat('Revision', number(k.modified), 'of the last write'),
      k.lease ? stat('Lease', `${duration(k.lease.remaining_ms)} left`, `of ${duration(k.lease.ttl_ms)} · id ${k.lease.id}`) : stat('Lease', 'none')),
    card(crumbs(folderOf(k.key)), k.shown < k.bytes && `the first ${bytes(k.shown)}`, k.bytes ? h('pre.whole', k.value) : empty('The value is empty.')),
  ];
}
