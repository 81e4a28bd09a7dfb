package jobs_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// BenchmarkPass plans for 1,000 nodes of 8 GPUs, in 10 pools, and 10,000 queued jobs.
func BenchmarkPass(b *testing.B) {
	random := rand.New(rand.NewPCG(1, 1))
	// Most jobs are small, with a tail of gangs.
	mixed := func(i int) *pb.JobSpec {
		s := spec("", 1, []uint32{1, 1, 1, 1, 2, 4, 8}[random.IntN(7)], team(fmt.Sprint("t", i%20)))
		if s.Tier, s.Priority = pb.Tier(random.IntN(4)), pb.Priority(random.IntN(3)); i%20 == 0 {
			s.Resources.InstanceCount, s.Resources.GpusPerInstance = 2<<random.IntN(6), 8
		}
		if i%2 == 0 {
			pool(fmt.Sprint(random.IntN(10)))(s)
		}
		return s
	}
	oneGPU := func(options ...option) func(int) *pb.JobSpec {
		return func(int) *pb.JobSpec { return spec("", 1, 1, options...) }
	}
	for _, c := range []struct {
		name            string
		running, queued func(int) *pb.JobSpec
		share           bool
	}{
		{"idle", nil, mixed, false},
		{"full", oneGPU(), mixed, false},
		{"full of spot", oneGPU(spot), mixed, false},
		{"no two alike", oneGPU(), func(i int) *pb.JobSpec {
			s := mixed(i)
			s.Resources.MemoryBytesPerInstance = int64(i+1) << 20
			return s
		}, false},
		{"all would share", oneGPU(), oneGPU(sharing), false},
		{"all do share", oneGPU(), oneGPU(sharing), true},
	} {
		b.Run(c.name, func(b *testing.B) {
			l := newLab(b)
			for i := range 1000 {
				l.register(&pb.NodeSpec{Name: fmt.Sprint("n", i), Gpus: 8, AllowSharing: c.share, Labels: map[string]string{"pool": fmt.Sprint(i % 10)}})
			}
			for i := 0; i < 8000 && c.running != nil; i++ {
				l.log.Must(ops.SubmitJob(c.running(i)))
			}
			l.schedule()
			for i := range 10_000 {
				l.log.Must(ops.SubmitJob(c.queued(i)))
			}
			if c.running != nil && !c.share {
				l.schedule() // what is left has no early end
			}
			for b.Loop() {
				l.machine.Plan()
			}
		})
	}
}
