// What the views share: wording of numbers, and small pieces of page.
import {h} from './dom.js';

export const number = (n) => Math.round(n ?? 0).toLocaleString('en');
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? '' : 's'}`;
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(n || 1) / 10));
  return `${+(n / 1024 ** power).toFixed(1)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export function duration(ms) {
  const s = Math.max(0, Math.floor(ms / 1000));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor(s / 60) % 60}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor(s / 3600) % 24}h`;
}

export const ago = (when) => h('time', {title: new Date(when).toLocaleString()}, `${duration(Date.now() - new Date(when))} ago`);
export const few = (names, total) => (names ?? []).join(', ') + (total > names?.length ? ` and ${number(total - names.length)} more` : '');

// The address changes before "hashchange" tells of it. Until then the data is the old page's, and so is the route.
let followed;
export const route = () => followed;

export function followAddress() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  followed = {name: name || 'cluster', query: Object.fromEntries(new URLSearchParams(query))};
  return followed;
}

export function address(name, query = {}) {
  const params = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${name}${params && '?'}${params}`;
}

export const here = (changes) => address(route().name, {...route().query, ...changes});
export const link = (name, query, ...text) => h('a', {href: address(name, query)}, text);

// outside is the only link that leaves the dashboard. It is plain text unless the URL is http or https.
export function outside(url, text, attributes = {target: '_blank'}) {
  const parsed = URL.parse(url);
  const safe = parsed?.protocol === 'http:' || parsed?.protocol === 'https:';
  return safe ? h('a.outside', {href: parsed.href, rel: 'noopener noreferrer', ...attributes}, text) : h('span', text);
}

const tones = {
  good: 'healthy leader running live up joined serving',
  busy: 'blocked starting assigned ready finished succeeded completed',
  warn: 'degraded forming ending awaited queued stopping draining stale silent interrupted sitting_out',
  bad: 'lost failed error timed_out unreachable alarmed no_quorum no_answer',
};

// badge is a state's word. Its tone has a shape as well as a colour.
export function badge(word, text = word.replaceAll('_', ' ')) {
  const tone = Object.keys(tones).find((name) => tones[name].split(' ').includes(word.toLowerCase())) ?? 'plain';
  return h(`span.badge.${tone}`, text);
}

export const mono = (text) => h('span.mono', text);
export const faint = (...text) => h('span.faint', text);
export const empty = (...text) => h('p.empty', text);
export const title = (text, ...beside) => h('div.title', h('h1', text), beside);
export const card = (heading, aside, ...body) => h('section.card', h('header', h('h2', heading), h('div.aside', aside)), body);
export const stats = (...items) => h('div.stats', items);
export const stat = (label, value, note) => h('div.stat', h('div.label', label), h('div.value', value), h('div.note', note));
export const meter = (value, max) => h('progress', {value, max: max || 1});
export const facts = (pairs) => h('dl', Object.entries(pairs).map(([name, value]) => value && [h('dt', name), h('dd', value)]));

// table takes rows of cells. A heading that begins with # is that of a column of numbers.
export function table(headings, rows, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const align = (i) => (headings[i].startsWith('#') ? '.num' : '');
  return h('div.scroll', h('table',
    h('thead', h('tr', headings.map((heading, i) => h(`th${align(i)}`, heading.replace('#', ''))))),
    h('tbody', rows.map((row) => h('tr', row.map((cell, i) => h(`td${align(i)}`, cell)))))));
}

export const step = (text, href) => (href ? h('a.button', {href}, text) : h('span.button.off', text));

export function pager({items, skip, size, total}, parameter) {
  if (total <= size) return '';
  return h('span.pager', `${number(skip + 1)}–${number(skip + items.length)} of ${number(total)}`,
    step('Previous', skip > 0 && here({[parameter]: skip - size})), step('Next', skip + size < total && here({[parameter]: skip + size})));
}

export function prefixForm(placeholder) {
  return h('form.search', {role: 'search'},
    h('input', {name: 'prefix', value: route().query.prefix, placeholder, 'aria-label': 'Prefix', autocomplete: 'off', spellcheck: 'false'}),
    h('button', 'Go'));
}
