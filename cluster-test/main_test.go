package clustertest

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// testTimeout bounds any one wait. It is far more than a busy machine needs, so
// running out of it means a hang.
const testTimeout = 2 * time.Minute

// moduleRoot is the checkout, seen from this package.
const moduleRoot = ".."

const testsPerCore = 3

var binaryDir string

func TestMain(m *testing.M) {
	// A test spends most of its time waiting for a lease or an election. -parallel overrides this.
	err := flag.Set("test.parallel", strconv.Itoa(testsPerCore*runtime.GOMAXPROCS(0)))
	if err != nil {
		panic(err)
	}
	if binaryDir, err = os.MkdirTemp("", "muster-cluster-test"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(binaryDir)
	m.Run()
}

// binary returns the path of muster, built from this checkout on first use.
func binary(t *testing.T) string {
	t.Helper()
	path, err := build()
	require.NoError(t, err)
	return path
}

var build = sync.OnceValues(func() (string, error) {
	// "go test" caches a result until a file that the test looked at changes,
	// and it cannot see what the compiler looks at on the test's behalf.
	err := filepath.WalkDir(moduleRoot, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != moduleRoot && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		return err
	})
	if err != nil {
		return "", err
	}
	path := filepath.Join(binaryDir, "muster")
	if output, err := exec.Command("go", "build", "-o", path, moduleRoot+"/cmd/muster").CombinedOutput(); err != nil {
		return "", fmt.Errorf("build muster: %w\n%s", err, output)
	}
	return path, nil
})

// testContext returns a context that ends with the test, or after testTimeout.
func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	return ctx
}

// eventually waits until condition holds. It calls it on the test's goroutine,
// so the condition may use require.
func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}
