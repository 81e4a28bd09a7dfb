package tcpstore

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/membertest"
)

var signalKeys = []string{"/exception_dump", "/timeout_dump", "/default_pg/0//cuda//remote_error:0"}

func TestNCCLsPollsAreAnsweredThroughAnOutage(t *testing.T) {
	for _, key := range signalKeys {
		t.Run(key, func(t *testing.T) {
			t.Parallel()
			cluster := membertest.Start(t, 1)
			p := serve(t, cluster.Client().WithPrefix("job"))
			failing, peer := p.raw(), p.raw()
			cluster.Stop(0)

			failing.send(opSet, "/stalled", "v", opCheck, 1, key).expect(notReady)
			failing.send(opSet, key, "rank", opCheck, 1, key).expect(ready)
			peer.send(opCheck, 1, key).expect(ready).send(opWait, 1, key).expect(ready).send(opGet, key).expect("rank")

			cluster.Restart(0)
			p.waitValue(key, "rank")
		})
	}
}

func TestASignalFollowsTheStore(t *testing.T) {
	const key = "/exception_dump"
	one, two := startTwo(t)
	writer, poller := one.raw(), two.dial()
	sees := func(want bool) func() bool {
		return func() bool {
			present, err := poller.Check(key[1:])
			return assert.NoError(t, err) && present == want
		}
	}
	writer.send(opSet, key, "early").inStep()
	two.eventually("a signal from before the first poll is seen", sees(true))
	writer.send(opDeleteKey, key).expect(1).send(opCheck, 1, key).expect(notReady)
	two.eventually("its deletion is seen", sees(false))
	writer.send(opSet, key, "late")
	two.eventually("a later signal is seen", sees(true))
	two.raw().send(opGet, key).expect("late")
}
