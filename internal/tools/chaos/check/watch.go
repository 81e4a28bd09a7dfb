package check

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Watch is everything that one client's watch received.
type Watch struct {
	Client    string
	Responses []*pb.WatchResponse
}

// Watches requires that every watch was ordered, gapless and without repeats, that replaying it leads from Before to
// After, and that it agrees with every version of a key that an operation read.
func Watches(h *History) error {
	if len(h.Watches) == 0 || h.After.Revision <= h.Before.Revision {
		return fmt.Errorf("%w: there was nothing to watch, or nobody watched", ErrInconclusive)
	}
	for _, watch := range h.Watches {
		if err := checkWatch(h, watch.Responses); err != nil {
			return fmt.Errorf("the watch of %s: %w", watch.Client, err)
		}
	}
	return nil
}

func checkWatch(h *History, responses []*pb.WatchResponse) error {
	events, reached, err := inOrder(responses, h.Before.Revision)
	if err != nil {
		return err
	}
	if reached < h.After.Revision {
		return fmt.Errorf("stopped at revision %d, short of %d", reached, h.After.Revision)
	}
	if err := replay(events, h.Before, h.After); err != nil {
		return err
	}
	return agreeWithReads(events, h.Operations)
}

// inOrder returns the events and the revision that they reach. It fails unless each revision arrives exactly once, in
// one response and in order. Every revision changes some key, so a missing one is a gap.
func inOrder(responses []*pb.WatchResponse, reached int64) ([]*pb.Event, int64, error) {
	var events []*pb.Event
	for i, response := range responses {
		if response.GetCreated() != (i == 0) {
			return nil, 0, fmt.Errorf("response %d has created=%t", i, response.GetCreated())
		}
		if i == 0 {
			continue
		}
		closed := reached
		for _, event := range response.GetEvents() {
			switch revision := event.GetKv().GetModRevision(); {
			case revision <= closed || revision < reached:
				return nil, 0, fmt.Errorf("revision %d is repeated or late: it follows %d", revision, reached)
			case revision > reached+1:
				return nil, 0, fmt.Errorf("there is a gap between revisions %d and %d", reached, revision)
			default:
				events, reached = append(events, event), revision
			}
		}
		if response.GetRevision() != reached {
			return nil, 0,
				fmt.Errorf("reported progress to revision %d with events up to %d", response.GetRevision(), reached)
		}
	}
	return events, reached, nil
}

// replay detects an event that was lost or duplicated within a revision.
func replay(events []*pb.Event, before, after Snapshot) error {
	keys := map[string]*pb.KeyValue{}
	for _, kv := range before.KVs {
		keys[string(kv.GetKey())] = kv
	}
	for _, event := range events {
		if event.GetKv().GetModRevision() > after.Revision {
			break
		}
		key := string(event.GetKv().GetKey())
		switch previous := keys[key]; {
		case event.GetDeleted() && previous != nil:
			delete(keys, key)
		case !event.GetDeleted() && event.GetKv().GetVersion() == previous.GetVersion()+1:
			keys[key] = event.GetKv()
		default:
			return fmt.Errorf("the event {%v} cannot follow {%v}", event, previous)
		}
	}
	for _, kv := range after.KVs {
		if replayed := keys[string(kv.GetKey())]; !proto.Equal(kv, replayed) {
			return fmt.Errorf("the events end in {%v}, but the store holds {%v}", replayed, kv)
		}
	}
	if len(keys) != len(after.KVs) {
		return fmt.Errorf("the events leave %d keys, but the store holds %d", len(keys), len(after.KVs))
	}
	return nil
}

func agreeWithReads(events []*pb.Event, operations []Operation) error {
	type version struct {
		key              string
		revision, number int64
	}
	values := map[version]string{}
	for _, event := range events {
		kv := event.GetKv()
		values[version{string(kv.GetKey()), kv.GetModRevision(), kv.GetVersion()}] = string(kv.GetValue())
	}
	for _, o := range operations {
		if o.Terse {
			continue
		}
		for _, result := range o.Response.GetTxn().GetResults() {
			for _, kv := range result.GetKvs() {
				key := string(o.Request.GetPrefix()) + "/" + string(kv.GetKey())
				value, ok := values[version{key, kv.GetModRevision(), kv.GetVersion()}]
				// A read of keys alone has no value to compare.
				if !ok || len(kv.GetValue()) > 0 && value != string(kv.GetValue()) {
					return violation([]Step{o.step(true)}, "no event matches {%v}, which a client read", kv)
				}
			}
		}
	}
	return nil
}
