package trial

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/fvbommel/sortorder"
)

// Liveness says whether a key's writer is known to be alive.
type Liveness string

const (
	// Live keys are under a lease, so their writer was heard from within its TTL.
	Live Liveness = "live"
	// Unleased keys outlive their writer, and may be stale.
	Unleased Liveness = "unleased"
	// Lost keys were deleted because their lease expired or their holder failed.
	Lost Liveness = "lost"
)

// Entry is one key, or what is remembered of a lost one.
type Entry struct {
	// Name is the part of the key below its section, such as a model's role.
	Name     string    `json:"name,omitempty"`
	Value    string    `json:"value"`
	Liveness Liveness  `json:"liveness"`
	LostAt   time.Time `json:"lost_at,omitzero"`
	// revision is when the key was last written or lost.
	revision int64
}

// Worker joins a worker's status and address, either of which may be empty.
type Worker struct {
	Name string `json:"name"`
	// Status is LOST for a lost worker. LastStatus then has the last status that the worker reported.
	Status     string    `json:"status,omitempty"`
	LastStatus string    `json:"last_status,omitempty"`
	Address    string    `json:"address,omitempty"`
	Liveness   Liveness  `json:"liveness"`
	LostAt     time.Time `json:"lost_at,omitzero"`
}

// Trial is what the store says of a trial at one revision. Lists are in natural order.
type Trial struct {
	Name     Name  `json:"trial"`
	Revision int64 `json:"revision"`
	// Registered is the date in the older layout's registry.
	Registered      string   `json:"registered,omitempty"`
	Status          *Entry   `json:"experiment_status,omitempty"`
	TrainingSamples *Entry   `json:"training_samples,omitempty"`
	Workers         []Worker `json:"workers"`
	GenServers      []Entry  `json:"gen_servers"`
	ModelVersions   []Entry  `json:"model_versions"`
	// WeightUpdate is the newest notice of weights on disk. Its name is the
	// version, and its value the time of saving in Unix seconds.
	WeightUpdate *Entry `json:"weight_update,omitempty"`
	// OtherKeys counts the keys that no field above accounts for, and OtherLost names the lost ones.
	OtherKeys int64   `json:"other_keys"`
	OtherLost []Entry `json:"other_lost"`
}

// finalStatuses are those that a worker reports as it exits.
var finalStatuses = []string{"COMPLETED", "INTERRUPTED", "ERROR"}

// fill distributes entries into t's fields. On entry, their names are full keys relative to the trial.
func (t *Trial) fill(entries []Entry) {
	t.Workers, t.GenServers, t.ModelVersions, t.OtherLost = []Worker{}, []Entry{}, []Entry{}, []Entry{}
	slices.SortFunc(entries, func(a, b Entry) int { return sortorder.NaturalCompare(a.Name, b.Name) })
	status, address := map[string]Entry{}, map[string]Entry{}
	for _, whole := range entries {
		entry := whole
		section, name, nested := strings.Cut(whole.Name, "/")
		switch entry.Name = name; {
		case section == experimentStatus && !nested:
			entry.Value = strings.TrimPrefix(entry.Value, "ExpStatus.")
			t.Status = &entry
		case section == trainingSamples && !nested:
			t.TrainingSamples = &entry
		case section == statuses:
			status[name] = entry
		case section == addresses || section == olderAddresses:
			if entry.revision > address[name].revision {
				address[name] = entry
			}
		case section == genServers:
			t.GenServers = append(t.GenServers, entry)
		case section == modelVersions:
			t.ModelVersions = append(t.ModelVersions, entry)
		case section == weightUpdates:
			t.WeightUpdate = &entry
		case entry.Liveness == Lost:
			t.OtherLost = append(t.OtherLost, whole)
			continue
		default:
			continue
		}
		if entry.Liveness != Lost {
			t.OtherKeys--
		}
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(status)), maps.Keys(address))
	slices.SortFunc(names, sortorder.NaturalCompare)
	for _, name := range slices.Compact(names) {
		t.Workers = append(t.Workers, joinWorker(name, status[name], address[name]))
	}
}

// joinWorker combines a worker's two keys and decides whether it is alive. The older layout puts only the address under
// a lease, so either key may be the one that tells.
func joinWorker(name string, status, address Entry) Worker {
	w := Worker{Name: name, Status: status.Value, Address: address.Value, Liveness: Unleased}
	latest := status
	if address.revision > status.revision {
		latest = address
	}
	reportedExit := status.Liveness == Unleased && slices.Contains(finalStatuses, status.Value)
	switch {
	case status.Liveness == Live || address.Liveness == Live && status.Liveness != Lost:
		w.Liveness = Live
		if address.Liveness == Lost {
			w.Address = ""
		}
	case latest.Liveness == Lost && !reportedExit:
		w.Liveness, w.LostAt = Lost, latest.LostAt
		w.Status, w.LastStatus = "LOST", status.Value
	case status.Liveness == Lost:
		// The address belongs to a replacement worker, which has not reported a status yet.
		w.Status, w.Liveness = "", latest.Liveness
	}
	return w
}
