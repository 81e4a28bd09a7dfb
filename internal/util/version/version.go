// Package version names this build of muster.
package version

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

// Version is the release that this source belongs to. python/pyproject.toml repeats it.
const Version = "0.1.0"

type Build struct {
	Version string `json:"version"`
	// Commit is empty unless the program was built in a git checkout.
	Commit string `json:"commit,omitempty"`
	// Modified is set if the checkout had uncommitted changes.
	Modified bool   `json:"modified,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func Current() Build {
	build := Build{Version: Version, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			switch setting.Key {
			case "vcs.revision":
				build.Commit = setting.Value
			case "vcs.modified":
				build.Modified = setting.Value == "true"
			}
		}
	}
	return build
}

// String is like "0.1.0 (commit 57d4716c0ffe, go1.26.8, linux/amd64)".
func (b Build) String() string {
	var source string
	if b.Commit != "" {
		source = fmt.Sprintf("commit %.12s, ", b.Commit)
	}
	if b.Modified {
		source += "modified, "
	}
	return fmt.Sprintf("%s (%s%s, %s)", b.Version, source, b.Go, b.Platform)
}
