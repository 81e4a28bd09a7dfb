package etcd_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

type watchStream struct {
	etcdserverpb.Watch_WatchClient
	t *testing.T
}

func openWatchStream(t *testing.T, conn *grpc.ClientConn) watchStream {
	t.Helper()
	stream, err := etcdserverpb.NewWatchClient(conn).Watch(membertest.Context(t))
	require.NoError(t, err)
	return watchStream{stream, t}
}

// A failure to send shows in next.
func (s watchStream) create(r *etcdserverpb.WatchCreateRequest) {
	_ = s.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: r}})
}

func (s watchStream) cancel(id int64) {
	_ = s.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CancelRequest{CancelRequest: &etcdserverpb.WatchCancelRequest{WatchId: id}}})
}

func (s watchStream) requestProgress() {
	_ = s.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{ProgressRequest: &etcdserverpb.WatchProgressRequest{}}})
}

func (s watchStream) next() *etcdserverpb.WatchResponse {
	s.t.Helper()
	response, err := s.Recv()
	require.NoError(s.t, err)
	return response
}

func allKeys(start int64) *etcdserverpb.WatchCreateRequest {
	return &etcdserverpb.WatchCreateRequest{RangeEnd: []byte{0}, StartRevision: start}
}

func TestProgressMatchesEveryWatcherOfTheStream(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, c *membertest.Cluster, addr string) {
		const history, writes, busy = 2000, 8000, 4
		const last = 1 + history + writes
		ctx, value := membertest.Context(t), make([]byte, 1000)
		require.NoError(t, pipeline(ctx, c.Server(0), history, putKey(10, value)))
		stream := openWatchStream(t, dial(t, addr))
		seen := [busy]int64{1, 1, 1 + history/2, 1 + history}
		for _, revision := range seen {
			stream.create(allKeys(revision + 1))
		}
		stream.create(&etcdserverpb.WatchCreateRequest{Key: []byte("quiet")})
		stream.requestProgress()

		// Each report lets some more writes through, so that the two stay mixed.
		reported := make(chan struct{}, writes)
		var writer errgroup.Group
		writer.Go(func() error {
			return pipeline(ctx, c.Server(0), writes, func(i int) *pb.Request {
				if i%400 == 399 {
					select {
					case <-reported:
					case <-ctx.Done():
					}
				}
				return putKey(10, value)(i)
			})
		})
		for progress := int64(0); progress < last; {
			response := stream.next()
			for _, event := range response.GetEvents() {
				seen[response.GetWatchId()]++
				if want, got := seen[response.GetWatchId()], event.GetKv().GetModRevision(); got != want {
					t.Fatalf("a gap or a repeat: revision %d in the place of %d", got, want)
				}
			}
			if response.GetWatchId() != -1 {
				require.True(t, response.GetCreated() || len(response.GetEvents()) > 0, "progress that nobody asked for")
				continue
			}
			require.GreaterOrEqual(t, response.GetHeader().GetRevision(), max(progress, 1+history))
			progress = response.GetHeader().GetRevision()
			require.Equal(t, [busy]int64{progress, progress, progress, progress}, seen)
			stream.requestProgress()
			select {
			case reported <- struct{}{}:
			default:
			}
		}
		require.NoError(t, writer.Wait())
	})
}

func TestPipelinedRequestsAreAnsweredInOrder(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, c *membertest.Cluster, addr string) {
		const rounds = 400
		stream := openWatchStream(t, dial(t, addr))
		go func() {
			for range rounds {
				stream.create(&etcdserverpb.WatchCreateRequest{Key: []byte("k0000")})
				stream.create(&etcdserverpb.WatchCreateRequest{Key: []byte("b"), RangeEnd: []byte("a")})
				stream.create(&etcdserverpb.WatchCreateRequest{Key: []byte("k0000"), WatchId: 9999, StartRevision: 1})
				stream.cancel(9999)
			}
			_ = stream.CloseSend()
		}()
		for round := range int64(rounds) {
			for _, want := range []string{fmt.Sprint(round, true, false), "-1 true true", "9999 true false", "9999 false true"} {
				response := stream.next()
				require.Equal(t, want, fmt.Sprint(response.GetWatchId(), response.GetCreated(), response.GetCanceled()))
			}
		}
		// All are in place, and go on although the client has closed its half.
		require.NoError(t, pipeline(membertest.Context(t), c.Server(0), 1, putKey(1, nil)))
		notified := map[int64]bool{}
		for range rounds {
			response := stream.next()
			require.Len(t, response.GetEvents(), 1)
			notified[response.GetWatchId()] = true
		}
		assert.Len(t, notified, rounds)
		assert.NotContains(t, notified, int64(9999))
	})
}

func TestAStalledWatcherDelaysNobodyAndIsToldOfCompaction(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"member", "proxy"} {
		t.Run(kind, func(t *testing.T) {
			// The stalled one watches 32 MiB go by, more than history and every buffer hold together.
			const rounds, smallWrites, largeWrites, largeBytes = 16, 50, 32, 64 << 10
			c := membertest.Start(t, 1, func(cfg *server.Config) { cfg.HistoryBytes = 8 << 20 })
			ctx, addr := membertest.Context(t), c.Endpoints()[0]
			if kind == "proxy" {
				addr = serve(t, c.Client(), etcd.Config{})
			}
			conn := dial(t, addr)
			stalled, others := openWatchStream(t, conn), make([]watchStream, 99)
			stalled.create(allKeys(0))
			require.True(t, stalled.next().GetCreated())
			for i := range others {
				others[i] = openWatchStream(t, conn)
				others[i].create(&etcdserverpb.WatchCreateRequest{Key: []byte("k0000")})
				require.True(t, others[i].next().GetCreated())
			}
			large := func(int) *pb.Request { return ops.Batch(ops.Put([]byte("large"), make([]byte, largeBytes), 0)) }
			for round := range int64(rounds) {
				require.NoError(t, pipeline(ctx, c.Server(0), largeWrites, large))
				require.NoError(t, pipeline(ctx, c.Server(0), smallWrites, putKey(1, nil)))
				for _, other := range others {
					for version := round * smallWrites; version < (round+1)*smallWrites; {
						for _, event := range other.next().GetEvents() {
							if version++; event.GetKv().GetVersion() != version {
								t.Fatalf("version %d in the place of %d", event.GetKv().GetVersion(), version)
							}
						}
					}
				}
			}

			revision, response := int64(1), stalled.next()
			for ; !response.GetCanceled(); response = stalled.next() {
				for _, event := range response.GetEvents() {
					revision++
					require.Equal(t, revision, event.GetKv().GetModRevision())
				}
				require.Less(t, revision, int64(rounds*(smallWrites+largeWrites)/2), "too much was kept for it")
			}
			assert.Greater(t, response.GetCompactRevision(), revision+1)
		})
	}
}

func TestProgressNotifyAndFragments(t *testing.T) {
	t.Parallel()
	cfg := etcd.Config{ProgressInterval: 20 * time.Millisecond, MaxRequestBytes: 512 << 10}
	onMemberAndProxy(t, cfg, func(t *testing.T, c *membertest.Cluster, addr string) {
		ctx, client := membertest.Context(t), connect(t, addr)
		quiet := client.Watch(ctx, "quiet", clientv3.WithProgressNotify())
		require.NoError(t, pipeline(ctx, c.Server(0), 10, putKey(10, make([]byte, 300<<10))))
		for revision := int64(0); revision < 11; {
			response := <-quiet
			require.True(t, response.IsProgressNotify(), "got %+v", response)
			revision = response.Header.Revision
		}
		_, err := client.Delete(ctx, "k", clientv3.WithPrefix())
		require.NoError(t, err)

		for fragment, want := range map[bool][]int{false: {10}, true: {3, 3, 3, 1}} {
			stream, request := openWatchStream(t, dial(t, addr)), allKeys(12)
			request.PrevKv, request.Fragment = true, fragment
			stream.create(request)
			require.True(t, stream.next().GetCreated())
			for i, events := range want {
				response := stream.next()
				assert.Len(t, response.GetEvents(), events)
				assert.Equal(t, i < len(want)-1, response.GetFragment())
				assert.Equal(t, fragment, proto.Size(response) < 1<<20)
			}
		}
	})
}

func TestAWatcherOfTheFutureGetsNoProgressUntilThen(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	stream := openWatchStream(t, dial(t, c.Endpoints()[0]))
	stream.create(allKeys(4))
	require.True(t, stream.next().GetCreated())
	stream.requestProgress()
	require.NoError(t, pipeline(membertest.Context(t), c.Server(0), 2, putKey(1, nil)))
	stream.requestProgress()
	assert.EqualValues(t, 3, stream.next().GetHeader().GetRevision())
}

func TestAWatchOfAKeyThatIsTooLongIsRefusedAlone(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, _ *membertest.Cluster, addr string) {
		stream := openWatchStream(t, dial(t, addr))
		stream.create(&etcdserverpb.WatchCreateRequest{Key: make([]byte, 65<<10), WatchId: 7})
		assert.Contains(t, stream.next().GetCancelReason(), "over the limit of 65536")
		stream.create(&etcdserverpb.WatchCreateRequest{Key: []byte("k"), WatchId: 7})
		assert.EqualValues(t, 7, stream.next().GetWatchId())
	})
}
