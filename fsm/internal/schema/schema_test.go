package schema

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestTheListsOfReleasedVersionsAreWellFormed(t *testing.T) {
	for _, list := range released {
		for line := range strings.Lines(list) {
			assert.Regexp(t, `^muster\.v1\.[\w.]+( \d+)*\n$`, line)
		}
	}
}

func TestANewFieldRequiresTheNextVersion(t *testing.T) {
	data, err := (&pb.Call{Request: ops.Batch(ops.Add([]byte("k"), 1, pb.AddOp_ENCODING_BIG_ENDIAN))}).MarshalVT()
	require.NoError(t, err)
	need, err := CheckCall(data)
	require.NoError(t, err)
	require.Equal(t, Need{Version: 1}, need)

	for feature, without := range map[string][2]string{
		"muster.v1.AddOp.delta":               {"muster.v1.AddOp 1 2 3\n", "muster.v1.AddOp 1 3\n"},
		"muster.v1.AddOp.ENCODING_BIG_ENDIAN": {"muster.v1.AddOp.Encoding 0 1 2\n", "muster.v1.AddOp.Encoding 0 1\n"},
	} {
		older := strings.Replace(version1, without[0], without[1], 1)
		w := walker{enums: true, need: Need{Version: 1}}
		require.NoError(t, w.walk(compile((&pb.Call{}).ProtoReflect().Descriptor(), parse([]string{older})), data))
		assert.Equal(t, Need{Version: 2, Feature: feature}, w.need)
	}
}
