package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	barrierPrefix = "barriers"
	barrierSize   = 4
	// maxLateness spreads out the arrivals, so that an early release is detectable.
	maxLateness = 100 * time.Millisecond
)

// startBarriers runs one group of ranks for each protocol through a series of barriers.
func (r *Run) startBarriers() {
	for _, protocol := range notEtcd {
		clients, passed := r.roaming(protocol), 0
		if len(clients) == 0 {
			continue
		}
		r.loop(func(random *rand.Rand) error {
			r.awaitBurst()
			passed++
			barrier := check.Barrier{Name: fmt.Sprintf("%s-%d", protocol, passed),
				Arrivals: make([]check.Arrival, barrierSize)}
			var ranks sync.WaitGroup
			for rank := range barrier.Arrivals {
				lateness := upTo(random, maxLateness)
				ranks.Go(func() {
					time.Sleep(lateness)
					barrier.Arrivals[rank] = r.arrive(r.ctx, clients[rank%len(clients)], barrier.Name, rank)
				})
			}
			ranks.Wait()
			// A barrier that the end of the run cut short is reported by Finish.
			if r.ctx.Err() == nil {
				r.record(func() { r.history.Barriers = append(r.history.Barriers, barrier) })
			}
			return nil
		})
	}
}

func (r *Run) arrive(ctx context.Context, client driver.Client, name string, rank int) check.Arrival {
	arrival := check.Arrival{Client: client.String()}
	sent := &pb.ArriveAtBarrier{
		Name: name, Size: barrierSize, Ranks: []uint32{uint32(rank)}, Host: fmt.Sprint("host", rank),
	}
	if client.Protocol == driver.Native {
		arrival.Value = fmt.Sprint(name, ".", rank)
		sent.Values = [][]byte{[]byte(arrival.Value)}
	}
	arrive := &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: sent}}
	o := r.call(ctx, client, under(barrierPrefix, ops.RendezvousCommand(arrive)))
	arrival.Called = o.Called
	// TCPStore's one call both arrives and waits.
	if o.Err == nil && client.Protocol == driver.Native {
		await := &pb.RendezvousQuery_AwaitBarrier{AwaitBarrier: &pb.AwaitBarrier{Name: name, Values: true}}
		o = r.call(ctx, client, under(barrierPrefix, ops.RendezvousQuery(&pb.RendezvousQuery{Query: await})))
	}
	arrival.Returned, arrival.Err = o.Returned, o.Err
	for _, value := range o.Response.GetRendezvous().GetBarrier().GetValues() {
		arrival.Gathered = append(arrival.Gathered, string(value))
	}
	return arrival
}
