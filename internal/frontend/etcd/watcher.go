package etcd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sort"
	"time"
	"weak"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// quorumTimeout is how long a watch from "now" waits for a quorum to confirm the current revision. After that it
	// uses the member's local revision, as etcd always does.
	quorumTimeout = time.Second
	// fragmentMargin is how far a fragment may exceed MaxRequestBytes.
	fragmentMargin = 512 << 10
)

type watcherState int

const (
	starting watcherState = iota
	live
	// A finished watcher sends no more. Its id is in use until the client cancels it.
	finished
)

type watcher struct {
	stream  *watchStream
	id      int64
	request *etcdpb.WatchCreateRequest
	ctx     context.Context
	stop    context.CancelFunc
	source  backend.WatchStream

	// The stream's lock guards these.
	state watcherState
	// through is the revision up to which the client has every event. wanted is the revision that a progress request is
	// waiting for.
	through, wanted int64
	// With progress_notify, the quiet timer sets notifyDue when the watcher has been idle for ProgressInterval.
	quiet     *time.Timer
	notifyDue bool
}

func newWatcher(s *watchStream, id int64, r *etcdpb.WatchCreateRequest) *watcher {
	w := &watcher{stream: s, id: id, request: r}
	w.ctx, w.stop = context.WithCancel(s.ctx)
	return w
}

func (w *watcher) run(turn <-chan struct{}, announced chan<- struct{}) {
	defer w.finish()
	revision, err := w.start()
	<-turn
	if err == nil {
		w.announce(revision)
	} else {
		w.refuse(toStatus(err))
	}
	close(announced)
	for err == nil {
		var response *pb.WatchResponse
		if response, err = w.source.Recv(); err == nil {
			w.deliver(response)
		} else {
			w.fail(err)
		}
	}
}

// start opens the backend's watch, and returns the revision for the "created" response.
func (w *watcher) start() (int64, error) {
	if from := w.request.GetStartRevision(); from > 0 {
		return w.open(w.ctx, from)
	}
	attempt, giveUp := context.WithCancel(w.ctx)
	timeout := time.AfterFunc(quorumTimeout, giveUp)
	if revision, err := w.open(attempt, 0); timeout.Stop() {
		return revision, err
	}
	revision, err := w.stream.localRevision(w.ctx)
	if err == nil {
		_, err = w.open(w.ctx, revision+1)
	}
	return revision, err
}

func (w *watcher) open(ctx context.Context, start int64) (int64, error) {
	w.source = w.stream.backend.OpenWatch(ctx, &pb.WatchRequest{
		Key: w.request.GetKey(), End: w.request.GetRangeEnd(), StartRevision: start,
		ReturnPrevious: w.request.GetPrevKv(), Credential: auth.Credential(ctx),
	})
	created, err := w.source.Recv()
	return created.GetRevision(), err
}

func (w *watcher) announce(revision int64) {
	s := w.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.ceiling != 0 {
		s.lifted.Wait()
	}
	w.state = live
	w.through = cmp.Or(w.request.GetStartRevision(), revision+1) - 1
	s.live[w] = struct{}{}
	s.latest = max(s.latest, revision)
	s.send(revision, &etcdpb.WatchResponse{WatchId: w.id, Created: true})
	if w.request.GetProgressNotify() {
		w.quiet = time.AfterFunc(s.ProgressInterval, func() {
			s.mu.Lock()
			w.notifyDue = true
			s.mu.Unlock()
			w.source.RequestProgress()
		})
	}
}

// refuse rejects the watcher. If the member is unavailable, it ends the stream, so that the client tries another.
func (w *watcher) refuse(err error) {
	s := w.stream
	if status.Code(err) == codes.Unavailable {
		s.end(err)
		return
	}
	s.mu.Lock()
	if s.watchers[w.id] == w {
		delete(s.watchers, w.id)
	}
	served := s.latest > 0
	s.mu.Unlock()
	if served && (errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) || errors.Is(err, rpctypes.ErrGRPCUserEmpty)) {
		s.end(errStaleStream)
		return
	}
	s.refuse(status.Convert(err).Message())
}

func (w *watcher) fail(err error) {
	s := w.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	switch failure := pb.AsError(err); {
	case w.state != live || s.ctx.Err() != nil:
	case failure.GetCode() == pb.Code_CODE_COMPACTED:
		s.send(0, &etcdpb.WatchResponse{WatchId: w.id, Canceled: true, CompactRevision: failure.GetOldestRevision()})
	case failure.GetCode() == pb.Code_CODE_UNAUTHENTICATED:
		s.end(errStaleStream)
	case failure.GetCode() == pb.Code_CODE_PERMISSION_DENIED:
		s.send(0, &etcdpb.WatchResponse{
			WatchId: w.id, Canceled: true, CancelReason: rpctypes.ErrPermissionDenied.Error(),
		})
	default:
		s.end(toStatus(err))
	}
}

// finish is idempotent. After it, nothing more is sent for the watcher.
func (w *watcher) finish() {
	s := w.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	w.state = finished
	delete(s.live, w)
	w.stop()
	if w.quiet != nil {
		w.quiet.Stop()
	}
	s.advanced.Signal()
}

// deliver sends a backend's response. If the response spans the ceiling, the later part waits until that is lifted.
func (w *watcher) deliver(response *pb.WatchResponse) {
	s := w.stream
	events, revision := response.GetEvents(), response.GetRevision()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest = max(s.latest, revision)
	for s.ceiling != 0 && revision > s.ceiling && w.state == live {
		below := sort.Search(len(events), func(i int) bool { return events[i].GetKv().GetModRevision() > s.ceiling })
		w.advance(events[:below], s.ceiling)
		events = events[below:]
		s.lifted.Wait()
	}
	if w.state != live {
		return
	}
	w.advance(events, revision)
	if len(response.GetEvents()) == 0 && w.through < w.wanted {
		// The report was already in flight, or comes from a member that is behind.
		time.AfterFunc(progressRetry, w.source.RequestProgress)
	}
}

func (w *watcher) advance(events []*pb.Event, revision int64) {
	s := w.stream
	w.through = max(w.through, revision)
	if wanted := w.convertShared(events); len(*wanted) > 0 || w.notifyDue {
		w.send(*wanted)
		runtime.KeepAlive(wanted) // for the other watchers, while this one waits to send
		if w.notifyDue = false; w.quiet != nil {
			w.quiet.Reset(s.ProgressInterval)
		}
	}
	s.advanced.Signal()
}

func (w *watcher) send(events []*mvccpb.Event) {
	s := w.stream
	if !w.request.GetFragment() || len(events) < 2 {
		s.send(w.through, &etcdpb.WatchResponse{WatchId: w.id, Events: events})
		return
	}
	left := len(events)
	for part := range partsOf(events, s.MaxRequestBytes+fragmentMargin) {
		left -= len(part)
		s.send(w.through, &etcdpb.WatchResponse{WatchId: w.id, Events: part, Fragment: left > 0})
	}
}

// previous returns an event's key as of the preceding revision, even if one transaction changed the key twice.
func previous(events []*pb.Event, i int) *pb.KeyValue {
	kv, before := events[i].GetKv(), events[i].GetPrevious()
	for i--; i >= 0 && before.GetModRevision() == kv.GetModRevision(); i-- {
		if bytes.Equal(events[i].GetKv().GetKey(), kv.GetKey()) {
			before = events[i].GetPrevious()
		}
	}
	return before
}

// eventsKey identifies a backend's list of events, and the filters for it.
type eventsKey struct {
	first           weak.Pointer[pb.Event]
	length          int
	noPut, noDelete bool
}

// convertShared converts a long list once for all the watchers that the backend has given it to.
func (w *watcher) convertShared(events []*pb.Event) *[]*mvccpb.Event {
	const long = 256
	convert := func() *[]*mvccpb.Event { return new(w.convert(events)) }
	if len(events) <= long {
		return convert()
	}
	return w.stream.converted.Get(eventsKey{
		first: weak.Make(events[0]), length: len(events),
		noPut:    slices.Contains(w.request.GetFilters(), etcdpb.WatchCreateRequest_NOPUT),
		noDelete: slices.Contains(w.request.GetFilters(), etcdpb.WatchCreateRequest_NODELETE),
	}, convert)
}

// convert converts events to etcd's, omitting those that the watcher filters out.
func (w *watcher) convert(events []*pb.Event) []*mvccpb.Event {
	converted := make([]*mvccpb.Event, 0, len(events))
	for i, event := range events {
		kind, filter := mvccpb.Event_PUT, etcdpb.WatchCreateRequest_NOPUT
		if event.GetDeleted() {
			kind, filter = mvccpb.Event_DELETE, etcdpb.WatchCreateRequest_NODELETE
		}
		if !slices.Contains(w.request.GetFilters(), filter) {
			converted = append(converted, &mvccpb.Event{
				Type: kind, Kv: keyValue(event.GetKv()), PrevKv: keyValue(previous(events, i)),
			})
		}
	}
	return converted
}
