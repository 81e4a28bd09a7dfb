package outputs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wholefile"
)

// This file has what a Mirror remembers of the files that it has sent: its ledger on disk, and its manifest in storage.

// ManifestName is the file in a mirror's folder that lists what its source still has. Nothing is deleted from storage,
// so without it a job that keeps its last three checkpoints would be given back all that it ever wrote.
const ManifestName = "muster-manifest.json"

// entry describes the stored version of a file.
type entry struct {
	version
	Mode fs.FileMode `json:"mode,omitempty"`
	// Identity tells the file from another that later has its name, and Sum is the hash of its ends. Zero is unknown.
	Identity uint64 `json:"identity,omitempty"`
	Sum      uint64 `json:"sum,omitempty"`
	// Unfinished says that it was still being written, so it is not worth protecting.
	Unfinished bool `json:"unfinished,omitempty"`
	// Inherited says that this version came from elsewhere, and is not in this mirror's folder yet.
	Inherited bool `json:"inherited,omitempty"`
}

// load reads the ledger, once. The caller holds mu.
func (m *Mirror) load() {
	if m.sent != nil {
		return
	}
	if ledger, err := os.ReadFile(m.Ledger); err != nil || json.Unmarshal(ledger, &m.sent) != nil || m.sent == nil {
		m.sent = map[string]entry{}
	}
	m.failures, m.waits, m.sentAside = map[string]int{}, map[string]int{}, map[string]version{}
	m.recalled, m.unpublished = len(m.sent) == 0, true
}

// note changes an entry. The caller holds mu.
func (m *Mirror) note(name string, stored entry) {
	m.sent[name], m.unsaved = stored, true
	m.unpublished = m.unpublished || !m.Grows(name)
}

// save writes the ledger. The caller holds mu.
func (m *Mirror) save() error {
	root, err := os.OpenRoot(filepath.Dir(m.Ledger))
	if err != nil {
		return err
	}
	defer root.Close()
	err = wholefile.Write(root, filepath.Base(m.Ledger), wholefile.Attributes{}, func(to io.Writer) error {
		return json.NewEncoder(to).Encode(m.sent)
	})
	m.unsaved = err != nil
	return err
}

// recall believes the ledger only about the files that the storage still has.
func (m *Mirror) recall(ctx context.Context) error {
	m.mu.Lock()
	m.load()
	recalled := m.recalled
	m.mu.Unlock()
	if recalled {
		return nil
	}
	store, err := m.Open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	// Credentials may allow writing and no listing. All is then sent again, and stays protected meanwhile.
	stored, unlisted := store.List(ctx, m.To)
	sizes := map[string]int64{}
	for _, object := range stored {
		sizes[path.Join(m.To, object.Name)] = object.Size
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, e := range m.sent {
		switch size, has := sizes[m.key(name)]; {
		case e.Inherited:
		case unlisted != nil:
			e.ModifiedNs = 0
			m.sent[name] = e
		case !has:
			e.Inherited = true // no manifest may leave it out
			m.sent[name] = e
		case size != e.Size:
			m.sent[name] = entry{version: version{Size: size}, Mode: e.Mode, Unfinished: e.Unfinished}
		}
	}
	m.recalled = true
	return nil
}

// Inherit begins the ledger afresh, for files that were copied to Dir from elsewhere. No manifest is written until all
// of them are stored, so one that exists never has less than its predecessor.
func (m *Mirror) Inherit() error {
	root, err := os.OpenRoot(m.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	clear(m.sent)
	for _, folder := range m.Folders {
		for _, file := range workspace.Walk(root, folder, MaxFiles) {
			if name := string(file.GetPath()); file.GetProblem() == "" && fs.ValidPath(name) && !m.Grows(name) {
				e := describe(root, name, version{file.GetSize(), file.GetModifiedUnixNs()}, 0)
				e.Inherited = true
				m.sent[name] = e
			}
		}
	}
	m.recalled = true
	return m.save()
}

// finish ends a pass. A deleted file is forgotten only once every new one is stored, since one of those may be the
// checkpoint that takes its place.
func (m *Mirror) finish(tally *Tally) {
	m.mu.Lock()
	defer m.mu.Unlock()
	complete := true
	for name := range m.cut {
		if !m.lacksWhole(name) {
			continue
		}
		complete = false
		if _, known := m.sent[name]; known { // the part of it that an earlier pass sent is not to be restored
			delete(m.sent, name)
			m.unsaved, m.unpublished = true, true
		}
	}
	for name, waits := range m.waits {
		if m.Grows(name) {
			continue
		}
		if _, known := m.sent[name]; !known {
			complete = false
		}
		if waits >= patientPasses && m.failures[name] == 0 {
			tally.Behind = append(tally.Behind, name)
		}
	}
	slices.Sort(tally.Behind)
	for name := range m.sent {
		if complete && !m.present[name] {
			delete(m.sent, name)
			m.unsaved, m.unpublished = true, true
		}
	}
	if m.unsaved && m.Ledger != "" {
		_ = m.save() // without it, files are only sent again
	}
}

// lists reports whether a stored file belongs in the manifest. A draft does not, since List leaves those out.
func (m *Mirror) lists(name string) bool {
	return !m.Grows(name) && !strings.Contains("/"+name, "/"+DraftPrefix)
}

// publish writes the manifest, if it is due.
func (m *Mirror) publish(ctx context.Context, tally *Tally) error {
	m.mu.Lock()
	if !m.Manifest || !m.unpublished {
		m.mu.Unlock()
		tally.Published = m.Manifest
		return nil
	}
	listed := maps.Clone(m.sent)
	m.mu.Unlock()
	for name, e := range listed {
		switch {
		case !m.lists(name):
			delete(listed, name)
		case e.Inherited:
			return nil
		default:
			listed[name] = entry{version: e.version, Mode: e.Mode}
		}
	}
	manifest, err := json.Marshal(listed)
	if err != nil {
		return err
	}
	store, err := m.Open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	if err := store.Put(ctx, path.Join(m.To, ManifestName), int64(len(manifest)), bytes.NewReader(manifest)); err != nil {
		return fmt.Errorf("cannot write %s: %w", ManifestName, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unpublished, tally.Published = false, true
	return nil
}

// Mirrored is a stored file, with the attributes that its source had where those are known.
type Mirrored struct {
	Name     string
	Size     int64
	Modified time.Time
	Mode     fs.FileMode
}

// Contents returns the files in a folder's manifest. If it has none, listed is false and they are all that it holds.
func Contents(ctx context.Context, store Store, folder string) (files []Mirrored, listed bool, _ error) {
	objects, err := store.List(ctx, folder)
	if err != nil {
		return nil, false, err
	}
	var manifest map[string]entry
	if listed = slices.ContainsFunc(objects, func(o Object) bool { return o.Name == ManifestName }); listed {
		var text bytes.Buffer
		if err := store.Get(ctx, path.Join(folder, ManifestName), &text); err != nil {
			return nil, false, err
		}
		if err := json.Unmarshal(text.Bytes(), &manifest); err != nil {
			return nil, false, fmt.Errorf("%s/%s is damaged: %w", folder, ManifestName, err)
		}
	}
	for _, o := range objects {
		e, wanted := manifest[o.Name]
		file := Mirrored{Name: o.Name, Size: o.Size, Modified: o.Stored, Mode: cmp.Or(e.Mode, o.Mode)}
		if e.Size == o.Size && e.ModifiedNs != 0 {
			file.Modified = time.Unix(0, e.ModifiedNs)
		}
		if wanted || !listed {
			files = append(files, file)
		}
		delete(manifest, o.Name)
	}
	if len(manifest) > 0 {
		missing := slices.Min(slices.Collect(maps.Keys(manifest)))
		return nil, false, fmt.Errorf("%s lacks %.200q, which its manifest lists", folder, missing)
	}
	return files, listed, nil
}
