package fsm_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/muster/muster/"

// allowedImports are all that the state machine may use outside this module, at any remove. Add only a package whose
// results depend on nothing but its arguments: not on the Go version, GODEBUG or the Unicode tables.
var allowedImports = strings.Fields(`
	bufio bytes cmp container/list crypto/sha256 embed encoding/binary errors fmt hash/crc32 io iter maps math math/bits
	path reflect slices sort strconv strings sync sync/atomic unicode/utf8 unique unsafe
	github.com/cespare/xxhash/v2 github.com/dustin/go-humanize github.com/tidwall/btree
	github.com/planetscale/vtprotobuf/protohelpers
	google.golang.org/protobuf/encoding/protowire google.golang.org/protobuf/proto
	google.golang.org/protobuf/reflect/protoreflect google.golang.org/protobuf/runtime/protoimpl
`)

func TestTheStateMachineImportsNothingNondeterministic(t *testing.T) {
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".").Output()
	require.NoError(t, err)
	var shared []string
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		name, ours := strings.CutPrefix(paths[0], module)
		if !ours {
			continue
		}
		if !strings.HasPrefix(name, "fsm") {
			shared = append(shared, name)
		}
		for _, path := range paths[1:] {
			assert.True(t, strings.HasPrefix(path, module) || slices.Contains(allowedImports, path), "%s imports %s", name, path)
		}
	}
	assert.ElementsMatch(t, []string{"internal/api/keyrange", "proto/muster/log/v1", "proto/muster/v1"}, shared,
		"a change to one of these packages can change what a log means")
}
