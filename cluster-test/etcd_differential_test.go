package clustertest

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
)

var (
	etcdSeed  = flag.Uint64("etcd.seed", 1, "the seed of the program that is run against etcd and muster")
	etcdSteps = flag.Int("etcd.steps", 3000, "the length of that program")
)

// etcdSide is one of the servers that are given the same requests.
type etcdSide struct {
	name      string
	conn      *grpc.ClientConn
	operator  *grpc.ClientConn // for the calls on the whole cluster, which a proxy with a prefix refuses
	watch     etcdserverpb.Watch_WatchClient
	keepAlive etcdserverpb.Lease_LeaseKeepAliveClient
	// events holds what each watcher has got since they were last compared.
	events  map[int64][]*mvccpb.Event
	notices chan *etcdserverpb.WatchResponse
}

// differential requires every side to give the same answers as the first, which is etcd.
type differential struct {
	*etcdProgram
	t        *testing.T
	sides    []*etcdSide
	watchers []int64
	// compactions are the revisions whose hashes etcd may have kept.
	compactions []int64
	// outcomes counts each error, and each method's successes.
	outcomes map[string]int
}

func startDifferential(t *testing.T) *differential {
	d := &differential{etcdProgram: &etcdProgram{Rand: rand.New(rand.NewPCG(*etcdSeed, 0)), revision: 1}, t: t, outcomes: map[string]int{}}
	reference := startReferenceEtcd(t)
	member, behindProxy := startCluster(t, 1).Endpoints()[0], startCluster(t, 1)
	proxy, _ := behindProxy.startProxy("--prefix=team", "--listen")
	for _, side := range [][3]string{
		{"etcd", reference, reference}, {"a member", member, member}, {"a proxy", proxy, behindProxy.Endpoints()[0]},
	} {
		s := &etcdSide{name: side[0], conn: bareConn(t, side[1]), events: map[int64][]*mvccpb.Event{}, notices: make(chan *etcdserverpb.WatchResponse)}
		s.operator = bareConn(t, side[2])
		var err error
		s.watch, err = etcdserverpb.NewWatchClient(s.conn).Watch(t.Context())
		require.NoError(t, err)
		s.keepAlive, err = etcdserverpb.NewLeaseClient(s.conn).LeaseKeepAlive(t.Context())
		require.NoError(t, err)
		go func() {
			for response, err := s.watch.Recv(); err == nil; response, err = s.watch.Recv() {
				select {
				case s.notices <- response:
				case <-t.Context().Done():
				}
			}
		}()
		d.sides = append(d.sides, s)
	}
	return d
}

// normalized renders an answer without the fields that differ between clusters, and sorts what etcd leaves unordered.
func normalized(answer proto.Message, err error) string {
	if err != nil {
		return err.Error()
	}
	answer = proto.Clone(answer)
	_ = protorange.Range(answer.ProtoReflect(), func(path protopath.Values) error {
		message, _ := path.Index(-1).Value.Interface().(interface{ Interface() proto.Message })
		if message == nil {
			return nil
		}
		switch m := message.Interface().(type) {
		case *etcdserverpb.ResponseHeader:
			m.ClusterId, m.MemberId, m.RaftTerm = min(m.ClusterId, 1), min(m.MemberId, 1), min(m.RaftTerm, 1)
		case *etcdserverpb.LeaseTimeToLiveResponse:
			if m.TTL > m.GrantedTTL/2 && m.TTL < m.GrantedTTL {
				m.TTL = m.GrantedTTL - 1
			}
			slices.SortFunc(m.Keys, bytes.Compare)
		case *etcdserverpb.LeaseLeasesResponse:
			slices.SortFunc(m.Leases, func(a, b *etcdserverpb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
		case *etcdserverpb.HashKVResponse:
			m.Hash, m.CompactRevision = 0, 0
		}
		return nil
	})
	return prototext.Format(answer)
}

// agree returns etcd's answer.
func agree[Answer proto.Message](d *differential, what string, req proto.Message, ask func(*etcdSide) (Answer, error)) (Answer, error) {
	d.t.Helper()
	want, wantErr := ask(d.sides[0])
	for _, side := range d.sides[1:] {
		require.Equal(d.t, normalized(want, wantErr), normalized(ask(side)),
			"%s differs from etcd at revision %d, compacted to %d, in %s of\n%s", side.name, d.revision, d.compacted, what, prototext.Format(req))
	}
	if wantErr != nil {
		what = wantErr.Error()
	}
	d.outcomes[what]++
	return want, wantErr
}

func (d *differential) call(method string, req, answerType proto.Message) error {
	d.t.Helper()
	answer, err := agree(d, method, req, func(s *etcdSide) (proto.Message, error) {
		answer, conn := proto.Clone(answerType), s.conn
		if method == etcdserverpb.KV_Compact_FullMethodName || method == etcdserverpb.Maintenance_HashKV_FullMethodName {
			conn = s.operator
		}
		return answer, conn.Invoke(testContext(d.t), method, req, answer)
	})
	d.revision = max(d.revision, answer.(interface {
		GetHeader() *etcdserverpb.ResponseHeader
	}).GetHeader().GetRevision())
	return err
}

func (d *differential) step() {
	switch draw := d.IntN(100); {
	case draw < 22:
		_ = d.call(etcdserverpb.KV_Put_FullMethodName, d.put(true), &etcdserverpb.PutResponse{})
	case draw < 42:
		_ = d.call(etcdserverpb.KV_Range_FullMethodName, d.read(), &etcdserverpb.RangeResponse{})
	case draw < 46:
		d.streamRange()
	case draw < 50:
		_ = d.call(etcdserverpb.KV_DeleteRange_FullMethodName, d.delete(), &etcdserverpb.DeleteRangeResponse{})
	case draw < 80:
		_ = d.call(etcdserverpb.KV_Txn_FullMethodName, d.txn(0), &etcdserverpb.TxnResponse{})
	case draw < 92:
		d.leaseStep()
	case draw < 93:
		if revision := d.sometimes(2, d.someRevision()); revision == d.compacted || !slices.Contains(d.compactions, revision) {
			_ = d.call(etcdserverpb.Maintenance_HashKV_FullMethodName, &etcdserverpb.HashKVRequest{Revision: revision}, &etcdserverpb.HashKVResponse{})
		}
	case draw < 95:
		d.compact()
	case draw < 98 && len(d.watchers) < 8:
		d.createWatcher()
	case len(d.watchers) > 0:
		d.compareEvents()
		d.cancelWatcher(oneOf(d.etcdProgram, d.watchers...))
	}
}

func (d *differential) streamRange() {
	req := d.read()
	if req.SortOrder == etcdserverpb.RangeRequest_NONE {
		req.SortTarget = etcdserverpb.RangeRequest_KEY
	}
	_, _ = agree(d, "RangeStream", req, func(s *etcdSide) (*etcdserverpb.RangeResponse, error) {
		stream, err := etcdserverpb.NewKVClient(s.conn).RangeStream(testContext(d.t), req)
		require.NoError(d.t, err)
		for whole := new(etcdserverpb.RangeResponse); ; {
			part, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return whole, nil
			} else if err != nil {
				return nil, err
			}
			proto.Merge(whole, part.GetRangeResponse())
		}
	})
}

func (d *differential) leaseStep() {
	grant := func(id, ttl int64) {
		_ = d.call(etcdserverpb.Lease_LeaseGrant_FullMethodName, &etcdserverpb.LeaseGrantRequest{ID: id, TTL: ttl}, &etcdserverpb.LeaseGrantResponse{})
	}
	switch id := d.lease(); d.IntN(9) {
	case 0, 1, 2:
		grant(id, oneOf[int64](d.etcdProgram, 10_000, 20_000, 9_000_000_000, 9_000_000_001))
	case 3:
		_ = d.call(etcdserverpb.Lease_LeaseRevoke_FullMethodName, &etcdserverpb.LeaseRevokeRequest{ID: id}, &etcdserverpb.LeaseRevokeResponse{})
	case 4, 5:
		_ = d.call(etcdserverpb.Lease_LeaseTimeToLive_FullMethodName, &etcdserverpb.LeaseTimeToLiveRequest{ID: id, Keys: d.oneIn(2)}, &etcdserverpb.LeaseTimeToLiveResponse{})
	case 6:
		_ = d.call(etcdserverpb.Lease_LeaseLeases_FullMethodName, &etcdserverpb.LeaseLeasesRequest{}, &etcdserverpb.LeaseLeasesResponse{})
	default:
		req := &etcdserverpb.LeaseKeepAliveRequest{ID: id}
		_, _ = agree(d, "LeaseKeepAlive", req, func(s *etcdSide) (*etcdserverpb.LeaseKeepAliveResponse, error) {
			require.NoError(d.t, s.keepAlive.Send(req))
			return s.keepAlive.Recv()
		})
	}
}

func (d *differential) compact() {
	d.compareEvents()
	req := &etcdserverpb.CompactionRequest{Revision: d.someRevision(), Physical: true}
	if d.call(etcdserverpb.KV_Compact_FullMethodName, req, &etcdserverpb.CompactionResponse{}) == nil {
		d.compacted, d.compactions = req.Revision, append(d.compactions, req.Revision)
	}
}

// notice returns the next response that is wanted, and keeps the events before
// it. It calls idle now and then.
func (d *differential) notice(s *etcdSide, wanted func(*etcdserverpb.WatchResponse) bool, idle func()) *etcdserverpb.WatchResponse {
	for ctx := testContext(d.t); ; {
		select {
		case response := <-s.notices:
			for _, event := range response.GetEvents() {
				if event.GetKv().GetModRevision() == d.compacted {
					event.PrevKv = nil // etcd no longer has it
				}
				s.events[response.GetWatchId()] = append(s.events[response.GetWatchId()], event)
			}
			if wanted(response) {
				return response
			}
		case <-time.After(20 * time.Millisecond):
			idle()
		case <-ctx.Done():
			require.FailNow(d.t, "a watch request got no answer", s.name)
		}
	}
}

// askWatch sends a request, unless it is nil, and compares the next "created" or "canceled".
func (d *differential) askWatch(what string, req *etcdserverpb.WatchRequest) *etcdserverpb.WatchResponse {
	answer, _ := agree(d, what, req, func(s *etcdSide) (*etcdserverpb.WatchResponse, error) {
		if req != nil {
			require.NoError(d.t, s.watch.Send(req))
		}
		return d.notice(s, func(r *etcdserverpb.WatchResponse) bool { return r.GetCreated() || r.GetCanceled() }, func() {}), nil
	})
	return answer
}

func (d *differential) createWatcher() {
	req := d.watch()
	created := d.askWatch("watch", createWatch(req))
	if created.GetCanceled() {
		d.outcomes[created.GetCancelReason()]++
		return
	}
	d.watchers = append(d.watchers, created.GetWatchId())
	if req.StartRevision > 0 && req.StartRevision < d.compacted {
		d.askWatch("compacted watch", nil)
		d.cancelWatcher(created.GetWatchId())
	}
	for d.revision < req.StartRevision { // until then it would keep progress from being reported
		d.advance()
	}
}

func (d *differential) cancelWatcher(id int64) {
	d.askWatch("cancel", &etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CancelRequest{CancelRequest: &etcdserverpb.WatchCancelRequest{WatchId: id}}})
	d.watchers = slices.DeleteFunc(d.watchers, func(other int64) bool { return other == id })
}

func (d *differential) advance() {
	require.NoError(d.t, d.call(etcdserverpb.KV_Put_FullMethodName, &etcdserverpb.PutRequest{Key: []byte("b")}, &etcdserverpb.PutResponse{}))
}

// compareEvents uses progress at a fresh revision to know that all have arrived.
func (d *differential) compareEvents() {
	if len(d.watchers) == 0 {
		return
	}
	d.advance()
	_, _ = agree(d, "progress", requestProgress(), func(s *etcdSide) (*etcdserverpb.WatchResponse, error) {
		ask := func() { require.NoError(d.t, s.watch.Send(requestProgress())) }
		ask()
		if s != d.sides[0] { // only etcd drops a request that comes too early
			ask = func() {}
		}
		return d.notice(s, func(r *etcdserverpb.WatchResponse) bool {
			return r.GetWatchId() == -1 && r.GetHeader().GetRevision() == d.revision
		}, ask), nil
	})
	for _, id := range d.watchers {
		_, _ = agree(d, "events", &etcdserverpb.WatchCreateRequest{WatchId: id}, func(s *etcdSide) (*etcdserverpb.WatchResponse, error) {
			defer delete(s.events, id)
			return &etcdserverpb.WatchResponse{Events: s.events[id]}, nil
		})
	}
	for _, side := range d.sides {
		require.Empty(d.t, side.events, "%s sent events for no watcher", side.name)
	}
}

func TestEtcdAndMusterAnswerARandomProgramAlike(t *testing.T) {
	t.Parallel()
	d := startDifferential(t)
	for range *etcdSteps {
		d.step()
	}
	d.compareEvents()
	// Short leases come last, since the sides would see them end at different moments.
	for i, ttl := range []int64{-1, 0, 1, 2, 3} {
		require.NoError(t, d.call(etcdserverpb.Lease_LeaseGrant_FullMethodName, &etcdserverpb.LeaseGrantRequest{ID: int64(100 + i), TTL: ttl}, &etcdserverpb.LeaseGrantResponse{}))
	}
	require.Error(t, d.call(etcdserverpb.KV_Put_FullMethodName, &etcdserverpb.PutRequest{Key: []byte("k"), Value: make([]byte, 1536<<10)}, &etcdserverpb.PutResponse{}))

	var tally bytes.Buffer
	for _, outcome := range slices.Sorted(maps.Keys(d.outcomes)) {
		fmt.Fprintf(&tally, "\n%6d %s", d.outcomes[outcome], outcome)
	}
	t.Logf("%d revisions, and these outcomes:%s", d.revision, &tally)
	for _, err := range []error{
		rpctypes.ErrGRPCEmptyKey, rpctypes.ErrGRPCKeyNotFound, rpctypes.ErrGRPCValueProvided, rpctypes.ErrGRPCLeaseProvided,
		rpctypes.ErrGRPCTooManyOps, rpctypes.ErrGRPCDuplicateKey, rpctypes.ErrGRPCInvalidSortOption, rpctypes.ErrGRPCCompacted,
		rpctypes.ErrGRPCFutureRev, rpctypes.ErrGRPCLeaseNotFound, rpctypes.ErrGRPCLeaseExist, rpctypes.ErrGRPCLeaseTTLTooLarge,
	} {
		assert.Positive(t, d.outcomes[err.Error()], "the program never met %v", err)
	}
	assert.Positive(t, d.outcomes["compacted watch"], "no watch started too early")
}
