package server

import (
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
)

func TestANewMemberOutwaitsAnOutageOfTheOthers(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 2)
		c.settle()
		fresh, id := c.addMember(0, addLearner)
		c.stop(0)
		c.stop(1)

		// The others return only once it has asked in vain. It logs that on this goroutine.
		c.configs[fresh].Logger = hclog.New(&hclog.LoggerOptions{Name: "fresh", Output: t.Output(),
			Exclude: func(_ hclog.Level, message string, _ ...any) bool {
				if strings.Contains(message, "waiting for the cluster to join") && c.members[0] == nil {
					c.start(0)
					c.start(1)
				}
				return false
			}})
		require.Equal(t, id, c.start(fresh).node.Self().ID)
		c.settle()
		c.requireSameState()
	})
}
