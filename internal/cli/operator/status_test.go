package operator

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestStatusShowsTheClusterVersionAndWhoHoldsItBack(t *testing.T) {
	for _, c := range []struct {
		status     *pb.Status
		text, json string
	}{
		{&pb.Status{ClusterVersion: 2}, `Version: +2\n`, `"cluster_version":2,"cluster_version_held_by":[]`},
		{&pb.Status{}, `Version: +1\n`, `"cluster_version":1,`}, // from a member of the first release
		{
			&pb.Status{ClusterVersion: 1, Members: []*pb.Member{{Name: "a"}, {Name: "b", HoldsVersionBack: true}}},
			`Version: +1, until these members are upgraded and running: b\n`, `"cluster_version_held_by":["b"]`,
		},
	} {
		var text strings.Builder
		cmd := &cobra.Command{}
		cmd.SetOut(&text)
		require.NoError(t, printStatus(cmd, statusJSONOf(c.status)))
		assert.Regexp(t, c.text, text.String())
		encoded, err := json.Marshal(statusJSONOf(c.status))
		require.NoError(t, err)
		assert.Contains(t, string(encoded), c.json)
	}
}
