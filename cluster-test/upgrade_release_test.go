package clustertest

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// releaseCommit is the release from which this checkout must upgrade.
const releaseCommit = "3dda7fe8b93bcef7ca012134846af6732cb4d632"

// programs are what users have of one build.
type programs struct {
	muster string
	// goClient is testdata/upgrade/client.go.
	goClient string
	// python is the directory that has the Python package.
	python string
}

// theRelease builds the release from the repository's history, on first use.
func theRelease(t *testing.T) programs {
	t.Helper()
	needs.Commit(t, releaseCommit)
	needs.Program(t, "tar")
	needs.Torch(t)
	built, err := buildRelease()
	require.NoError(t, err)
	return built
}

var buildRelease = sync.OnceValues(func() (programs, error) {
	dir := filepath.Join(binaryDir, "release")
	source, bin := filepath.Join(dir, "source"), filepath.Join(dir, "bin")
	built := programs{filepath.Join(bin, "muster"), filepath.Join(bin, "upgrade"), filepath.Join(dir, "site")}
	if err := exportCommit(releaseCommit, source); err != nil {
		return built, err
	}
	if err := os.CopyFS(filepath.Join(source, "cmd", "upgrade"), os.DirFS("testdata/upgrade")); err != nil {
		return built, err
	}
	for _, step := range []*exec.Cmd{
		// With -trimpath, Go's build cache does not mind that the source is somewhere else each time.
		exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", bin+"/", "./cmd/muster", "./cmd/upgrade"),
		withEnv(exec.Command(os.Getenv("MUSTER_TEST_PYTHON"), "-m", "pip", "install", "--no-build-isolation", "--no-index",
			"--target", built.python, "./python"), "MUSTER_WHEEL_PROGRAM="+built.muster),
	} {
		step.Dir = source
		if output, err := step.CombinedOutput(); err != nil {
			return built, fmt.Errorf("build the release: %s: %w\n%s", step, err, output)
		}
	}
	return built, nil
})

func exportCommit(commit, dir string) error {
	archive, err := exec.Command("git", "-C", moduleRoot, "archive", commit).Output()
	if err != nil {
		return fmt.Errorf("git archive %s: %w", commit, err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	tar := exec.Command("tar", "-xf", "-", "-C", dir)
	tar.Stdin = bytes.NewReader(archive)
	if output, err := tar.CombinedOutput(); err != nil {
		return fmt.Errorf("unpack %s: %w\n%s", commit, err, output)
	}
	return nil
}
