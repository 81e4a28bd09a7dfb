package bench

import (
	"net"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
)

func TestEveryWorkRunsOverEveryProtocolThatHasIt(t *testing.T) {
	needs.Integration(t)
	cluster := membertest.Start(t, 3)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	proxy := tcpstore.Serve(listener, tcpstore.Config{
		Store: cluster.Client().WithPrefix("proxy"), Logger: hclog.NewNullLogger(),
	})
	defer func() { require.NoError(t, proxy.Shutdown(t.Context())) }()

	const clients, count, rounds = 6, 10, 2
	operations := map[string]int64{"barrier": clients * rounds, "join": clients, "leases": clients}
	for _, protocol := range Protocols {
		for _, work := range Works() {
			if work == "jobs" || work == "submit" { // they have a test of their own
				continue
			}
			t.Run(protocol+"/"+work, func(t *testing.T) {
				options := Defaults()
				options.Protocol, options.Endpoints, options.Duration = protocol, cluster.Endpoints(), time.Minute
				options.Clients, options.Count, options.Rounds = clients, count, rounds
				if protocol == TCPStore {
					options.Endpoints = []string{listener.Addr().String()}
				}
				if work == "leases" {
					options.Duration, options.TTL = time.Nanosecond, 6*time.Second
				}
				result, err := Run(t.Context(), work, options)
				if (work == "join" && protocol != Native) || (work == "leases" && protocol == TCPStore) {
					require.ErrorContains(t, err, "protocol has no "+work)
					return
				}
				require.NoError(t, err)
				want, special := operations[work]
				if !special {
					want = count
				}
				require.Equal(t, want, result.Operations)
				require.Zero(t, result.Lost)
				require.Positive(t, result.P50Millis)
			})
		}
	}
}

func TestLeasesThatEndAreCountedAsLost(t *testing.T) {
	cluster := membertest.Start(t, 1)
	for _, protocol := range []string{Native, Etcd} {
		r := &run{Options: Options{Protocol: protocol, Endpoints: cluster.Endpoints()}}
		require.NoError(t, r.connect(t.Context(), 1))
		defer r.disconnect()
		holder := r.conn(0).(leaser)
		lease, err := holder.grant(t.Context(), time.Hour)
		require.NoError(t, err)
		alive, err := holder.renew(t.Context(), []int64{12345, lease})
		require.NoError(t, err)
		require.Equal(t, []int64{lease}, alive)
	}
}

func TestPercentiles(t *testing.T) {
	var h histogram
	require.Zero(t, h.millis(0.5))
	for n := 1; n <= 1000; n++ {
		h.record(time.Duration(n) * time.Millisecond)
	}
	for share, want := range map[float64]float64{0.5: 500, 0.99: 990, 1: 1000} {
		require.InEpsilon(t, want, h.millis(share), 0.006)
	}
}
