// Package needs lets a test say what it requires beyond Go. A test whose need
// is not met is skipped by name, but fails under CI=true, so that CI cannot
// pass by skipping.
package needs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// Integration leaves a test to "make test-integration", which sets MUSTER_TEST_INTEGRATION. It is for a test that needs
// a framework, a cloud's stand-in, a browser or a packaged build, or that waits long in real time.
// Call it in the test's own function, where .ci/integration-tests looks for it.
func Integration(tb testing.TB) {
	tb.Helper()
	if os.Getenv("MUSTER_TEST_INTEGRATION") == "" {
		tb.Skip("an integration test: run make test-integration, or set MUSTER_TEST_INTEGRATION=1")
	}
}

// Program returns the path of a program on PATH.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	check(tb, name, err)
	return path
}

// Torch returns the path of a Python that has torch: MUSTER_TEST_PYTHON.
func Torch(tb testing.TB) string {
	tb.Helper()
	python := os.Getenv("MUSTER_TEST_PYTHON")
	if python == "" {
		check(tb, "torch", fmt.Errorf("MUSTER_TEST_PYTHON is not set; make test installs torch and sets it"))
	}
	check(tb, "torch", findTorch())
	return python
}

var findTorch = sync.OnceValue(func() error { return findModule(os.Getenv("MUSTER_TEST_PYTHON"), "torch") })

// Frameworks returns the directory of a Python that has a module, and of that
// Python's programs: MUSTER_TEST_FRAMEWORKS, for TensorFlow, Ray and mpi4py.
func Frameworks(tb testing.TB, module string) string {
	tb.Helper()
	dir := os.Getenv("MUSTER_TEST_FRAMEWORKS")
	if dir == "" {
		check(tb, module, fmt.Errorf("MUSTER_TEST_FRAMEWORKS is not set; make test-integration sets it"))
	}
	check(tb, module, findModule(filepath.Join(dir, "python"), module))
	return dir
}

// SystemPython returns the path of the system's Python, which must have a module
// that Debian packages.
func SystemPython(tb testing.TB, module string) string {
	tb.Helper()
	const python = "/usr/bin/python3"
	check(tb, "Debian's python3-"+module, findModule(python, module))
	return python
}

func findModule(python, module string) error {
	// Finding it takes milliseconds, where importing it can take seconds.
	const script = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"
	if err := exec.Command(python, "-c", script, module).Run(); err != nil {
		return fmt.Errorf("%s does not have it: %w", python, err)
	}
	return nil
}

// Namespaces requires what a testbed.Network does.
func Namespaces(tb testing.TB) {
	tb.Helper()
	// The script changes only the namespaces that unshare makes for it, which end with it.
	const script = `ip link add br0 type bridge && ip link add port type veth peer name eth0 &&
		nsenter --target $$ --net --uts --mount -- mount --no-mtab --bind /etc/hosts /etc/hosts && hostname trial`
	output, err := exec.Command("unshare", "--net", "--uts", "--mount", "sh", "-c", script).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, output)
	}
	check(tb, "network namespaces (Linux, root, ip, unshare and nsenter)", err)
}

func check(tb testing.TB, need string, err error) {
	tb.Helper()
	switch {
	case err == nil:
	case inCI():
		tb.Fatalf("needs %s: %v", need, err)
	default:
		tb.Skipf("needs %s: %v", need, err)
	}
}

func inCI() bool { return os.Getenv("CI") == "true" }
