// Package trial reads and clears the keys of AReaL's trials, in its current layout and in the older one of realhf.
package trial

import (
	"fmt"
	"slices"
	"strings"
)

// In the older layout, registryRoot/NAME holds the date of the trial NAME.
const registryRoot = "trial_registry"

// The sections that this package interprets. A section is the first path segment under a trial.
const (
	experimentStatus = "experiment_status"
	trainingSamples  = "training_samples"
	statuses         = "status"
	addresses        = "workers"
	olderAddresses   = "worker"
	genServers       = "gen_servers"
	modelVersions    = "model_version"
	weightUpdates    = "update_weights_from_disk"
)

var (
	sections = []string{experimentStatus, trainingSamples, statuses, addresses, olderAddresses, genServers,
		modelVersions, weightUpdates}
	// otherSections are not interpreted, but also identify a path as a trial.
	otherSections = []string{
		"worker_key", "gen_server_manager", "request_reply_stream", "push_pull_stream", "push_pull_stream_peers",
	}
)

// Name is USER/EXPERIMENT/TRIAL, the path of a trial's keys.
type Name string

const nameSegments = 3

// ParseName accepts only a full name, so that a typo cannot select many trials.
func ParseName(text string) (Name, error) {
	name := strings.TrimSuffix(text, "/")
	segments := strings.Split(name, "/")
	if len(segments) != nameSegments || slices.Contains(segments, "") || segments[0] == registryRoot {
		return "", fmt.Errorf(
			"%q is not a trial's name, which is USER/EXPERIMENT/TRIAL; 'muster trial list' has them", text)
	}
	return Name(name), nil
}

func (n Name) registryKey() []byte { return []byte(registryRoot + "/" + n) }

// trialOfKey returns the trial that a key belongs to, if the key identifies one.
func trialOfKey(key string) (_ Name, ok bool) {
	if registered, ok := strings.CutPrefix(key, registryRoot+"/"); ok {
		name, err := ParseName(registered)
		return name, err == nil
	}
	segments := strings.SplitN(key, "/", nameSegments+2)
	if len(segments) <= nameSegments || slices.Contains(segments[:nameSegments], "") {
		return "", false
	}
	section := segments[nameSegments]
	known := slices.Contains(sections, section) || slices.Contains(otherSections, section)
	return Name(strings.Join(segments[:nameSegments], "/")), known
}
