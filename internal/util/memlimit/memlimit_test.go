package memlimit

import (
	"math"
	"runtime"
	"runtime/debug"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheLowestCgroupLimitCounts(t *testing.T) {
	const unlimited = "9223372036854771712"
	for name, c := range map[string]struct {
		groups string
		files  map[string]string
		want   int64
	}{
		"none":             {"", nil, math.MaxInt64},
		"v2 with no limit": {"0::/a", map[string]string{"a/memory.max": "max"}, math.MaxInt64},
		"v2 container":     {"0::/", map[string]string{"memory.max": "1000"}, 1000},
		"v2 parent":        {"0::/a/b", map[string]string{"a/b/memory.max": "2000", "a/memory.max": "1000"}, 1000},
		"v2 high":          {"0::/a", map[string]string{"a/memory.max": "2000", "a/memory.high": "1000"}, 1000},
		"v1 container":     {"4:memory:/docker/x", map[string]string{"memory/memory.limit_in_bytes": "1000"}, 1000},
		"v1 parent": {"5:cpu:/c\n4:memory:/a/b\n0::/", map[string]string{
			"memory/a/b/memory.limit_in_bytes": unlimited, "memory/a/memory.limit_in_bytes": "1000",
			"memory/c/memory.limit_in_bytes": "1",
		}, 1000},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups + "\n")}}
		for path, text := range c.files {
			root["sys/fs/cgroup/"+path] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
		assert.Equal(t, c.want, cgroupLimit(root), name)
	}
}

func TestALowerGOMEMLIMITStays(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(100 << 20))
	assert.EqualValues(t, 100<<20, Available())
	defer New(1 << 30).Enforce()()
	assert.EqualValues(t, 100<<20, debug.SetMemoryLimit(-1))
}

func TestTheLevelFollowsTheHeapUpAndDown(t *testing.T) {
	limit := New(100_000_000)
	defer limit.Enforce()()
	assert.EqualValues(t, 80_000_000, debug.SetMemoryLimit(-1))
	held := make([]byte, 66_000_000)
	runtime.GC()
	require.Eventually(t, func() bool { return limit.At(Critical) }, time.Minute, PollInterval)
	runtime.KeepAlive(held)
	require.Eventually(t, func() bool { return !limit.At(High) }, time.Minute, PollInterval)
}
