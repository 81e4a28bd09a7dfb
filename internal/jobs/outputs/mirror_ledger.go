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

	"github.com/muster/muster/internal/jobs/storage"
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
	// Identity distinguishes the file from a later one with the same name. Sum is the hash of its two ends. Zero is
	// unknown.
	Identity uint64 `json:"identity,omitempty"`
	Sum      uint64 `json:"sum,omitempty"`
	// Tail is the hash of its last block.
	Tail uint64 `json:"tail,omitempty"`
	// Members counts the files in a zip archive.
	Members int `json:"members,omitempty"`
	// Link is the target of a symbolic link. A link is stored only as its entry in the manifest.
	Link string `json:"link,omitempty"`
	// Unfinished says that the file was still being written, so any later version may replace it.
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
	m.open = map[string]openFile{}
	m.verified = len(m.sent) == 0
	m.unpublished = true
}

// note changes an entry. The caller holds mu.
func (m *Mirror) note(name string, stored entry) {
	m.sent[name] = stored
	m.unsaved = true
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

// verifyLedger checks the ledger against storage, once, so that files which storage has lost are sent again.
func (m *Mirror) verifyLedger(ctx context.Context) error {
	m.mu.Lock()
	m.load()
	verified := m.verified
	m.mu.Unlock()
	if verified {
		return nil
	}
	store, err := m.Open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	// The credentials may allow writing but not listing. All files are then sent again, and their stored versions still
	// count as whole.
	stored, unlisted := store.List(ctx, m.To)
	sizes := map[string]int64{}
	for _, object := range stored {
		sizes[path.Join(m.To, object.Name)] = object.Size
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, e := range m.sent {
		switch size, has := sizes[m.key(name)]; {
		case e.Inherited, e.Link != "":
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
	m.verified = true
	return nil
}

// Inherit starts a new ledger, for files that were copied to Dir from elsewhere. The manifest marks each of them as
// inherited until it is stored, so that a restore knows to read the previous folder too.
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
	for _, file := range workspace.Walk(root, storage.MaxFiles, m.Folders...) {
		switch name := string(file.GetPath()); {
		case !fs.ValidPath(name) || m.Grows(name):
		case len(file.GetLink()) > 0:
			m.sent[name] = entry{Link: string(file.GetLink())}
		case file.GetProblem() == "":
			e := describe(root, name, version{file.GetSize(), file.GetModifiedUnixNs()}, 0)
			e.Inherited = true
			m.sent[name] = e
		}
	}
	m.verified = true
	return m.save()
}

// finish ends a pass. A deleted file is forgotten only once every new one is stored, since one of those may be the
// checkpoint that takes its place.
func (m *Mirror) finish(tally *Tally) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var unstored []string
	for name := range m.cut {
		if !m.lacksWhole(name) {
			continue
		}
		unstored = append(unstored, name)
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
			unstored = append(unstored, name)
		}
		if waits >= behindAfterPasses && m.failures[name] == 0 {
			tally.Behind = append(tally.Behind, name)
		}
	}
	slices.Sort(tally.Behind)
	for name, target := range m.links {
		// A link such as "latest" keeps its old target until all of the new one is stored.
		inTarget := func(file string) bool { return workspace.Within(file, path.Join(path.Dir(name), target)) }
		if m.sent[name].Link != target && !slices.ContainsFunc(unstored, inTarget) {
			m.note(name, entry{Link: target})
		}
	}
	for name := range m.sent {
		if len(unstored) == 0 && !m.KeepDeleted && !m.present[name] {
			delete(m.sent, name)
			m.unsaved, m.unpublished = true, true
		}
	}
	if m.unsaved && m.Ledger != "" {
		_ = m.save() // without it, files are only sent again
	}
}

// Stored returns the names of the files that a restore would get.
func (m *Mirror) Stored() (names []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, e := range m.sent {
		if m.lists(name) && e.Link == "" {
			names = append(names, name)
		}
	}
	return names
}

// lists reports whether a stored file belongs in the manifest. A draft does not, since List leaves those out.
func (m *Mirror) lists(name string) bool {
	return !m.Grows(name) && !strings.Contains("/"+name, "/"+storage.DraftPrefix)
}

// publish writes the manifest, if it is due.
func (m *Mirror) publish(ctx context.Context, tally *Tally) error {
	m.mu.Lock()
	listed, complete := map[string]entry{}, true
	for name, e := range m.sent {
		if m.Manifest && m.lists(name) {
			listed[name] = entry{version: e.version, Mode: e.Mode, Link: e.Link, Inherited: e.Inherited}
			complete = complete && !e.Inherited
		}
	}
	due := m.Manifest && m.unpublished
	m.mu.Unlock()
	if !due {
		tally.Published = m.Manifest && complete
		return nil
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
	err = store.Put(ctx, path.Join(m.To, ManifestName), int64(len(manifest)), bytes.NewReader(manifest))
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", ManifestName, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unpublished = false
	tally.Published = complete
	return nil
}

// Mirrored is a stored file, with the attributes that its source had where those are known.
type Mirrored struct {
	Name     string
	Size     int64
	Modified time.Time
	Mode     fs.FileMode
	// Link is set for a symbolic link, which has no content.
	Link string
}

// Contents returns the files in a folder's manifest, or all its files if it has none. complete says that there is a
// manifest, and that no file in it is still to be found in an earlier folder.
func Contents(ctx context.Context, store storage.Store, folder string) (files []Mirrored, complete bool, _ error) {
	objects, err := store.List(ctx, folder)
	if err != nil {
		return nil, false, err
	}
	var manifest map[string]entry
	listed := slices.ContainsFunc(objects, func(o storage.Object) bool { return o.Name == ManifestName })
	if listed {
		var text bytes.Buffer
		if err := store.Get(ctx, path.Join(folder, ManifestName), &text); err != nil {
			return nil, false, err
		}
		if err := json.Unmarshal(text.Bytes(), &manifest); err != nil {
			return nil, false, fmt.Errorf("%s/%s is damaged: %w", folder, ManifestName, err)
		}
	}
	complete = listed
	for name, e := range manifest {
		if e.Link != "" {
			files = append(files, Mirrored{Name: name, Link: e.Link})
		}
		if e.Link != "" || e.Inherited {
			delete(manifest, name)
		}
		complete = complete && !e.Inherited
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
	return files, complete, nil
}
