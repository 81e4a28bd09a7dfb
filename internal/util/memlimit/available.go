package memlimit

import (
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/util/machine"
)

// Available is the least of the machine's memory, the limits of the process's cgroups, and GOMEMLIMIT.
func Available() int64 {
	total, err := machine.MemoryBytes()
	if err != nil {
		total = assumedBytes
	}
	return min(int64(total), cgroupLimit(os.DirFS("/")), debug.SetMemoryLimit(-1))
}

// cgroupLimit is the lowest limit of the process's cgroup and its ancestors, in version 1 or 2. A
// container often sees its own cgroup at the root of the mount, where the walk upwards ends.
func cgroupLimit(root fs.FS) int64 {
	limit := int64(math.MaxInt64)
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup") // without it there are no cgroups
	for line := range strings.Lines(string(memberships)) {
		_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(line, ":")
		files := []string{"memory.max", "memory.high"}
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			files = []string{"memory.limit_in_bytes"}
		} else if controllers != "" {
			continue
		}
		for group = path.Clean("/" + group); ; group = path.Dir(group) {
			for _, file := range files {
				// A file that is missing, or that says "max", sets no limit.
				text, _ := fs.ReadFile(root, path.Join("sys/fs/cgroup", controllers, group, file))
				if bytes, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
					limit = min(limit, bytes)
				}
			}
			if group == "/" {
				break
			}
		}
	}
	return limit
}
