package clustertest

import (
	"debug/elf"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/util/version"
)

// newUser is a user with an empty home folder, and of this machine's settings only Go's.
type newUser struct {
	t            *testing.T
	home, python string
	checkout     string
	goSettings   []string
}

func startNewUser(t *testing.T) *newUser {
	t.Helper()
	n := &newUser{t: t, home: t.TempDir(), python: needs.Torch(t)}
	var err error
	n.checkout, err = filepath.Abs(moduleRoot)
	require.NoError(t, err)
	var settings map[string]string
	printed := start(t, exec.Command("go", "env", "-json", "GOCACHE", "GOMODCACHE", "GOPROXY", "GOFLAGS", "CGO_ENABLED")).succeed()
	require.NoError(t, json.Unmarshal([]byte(printed), &settings))
	for name, value := range settings {
		n.goSettings = append(n.goSettings, name+"="+value)
	}
	return n
}

// setUp runs a step of an installation in dir. It has no time limit, since it may have everything to compile.
func (n *newUser) setUp(dir, program string, args ...string) string {
	n.t.Helper()
	cmd := exec.Command(needs.Program(n.t, program), args...)
	cmd.Dir = dir
	cmd.Env = append([]string{"HOME=" + n.home, "PATH=" + os.Getenv("PATH"), "TMPDIR=" + n.t.TempDir()}, n.goSettings...)
	step := start(n.t, cmd)
	_, err := step.Wait(n.t.Context())
	require.NoError(n.t, err)
	return strings.TrimSpace(step.succeed())
}

// use returns a command that runs at home with nothing on its PATH, so that it can find no other muster.
func (n *newUser) use(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = n.home, []string{"HOME=" + n.home, "PATH=" + n.t.TempDir(), "TMPDIR=" + n.t.TempDir(), "OMP_NUM_THREADS=1"}
	return cmd
}

// repository commits the checkout as it stands to a new repository, and has builds record their commit.
func (n *newUser) repository() (path, commit string) {
	path = n.t.TempDir()
	n.setUp(path, "git", "init", "--bare")
	git := func(args ...string) string {
		return n.setUp(n.checkout, "git", append([]string{"--git-dir", path, "--work-tree", "."}, args...)...)
	}
	git("add", "--all")
	git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message", "Snapshot")
	n.goSettings = append(n.goSettings, "GOFLAGS="+n.setUp(n.home, "go", "env", "GOFLAGS")+" -buildvcs=true")
	return path, git("rev-parse", "HEAD")
}

// pipInstall makes a virtual environment that sees the tests' torch, installs in it, and returns its bin folder.
func (n *newUser) pipInstall(requirement ...string) string {
	n.setUp(n.home, n.python, "-m", "venv", "--without-pip", "venv")
	python := filepath.Join(n.home, "venv/bin/python")
	const site = "import sysconfig; print(sysconfig.get_path('purelib'))"
	link := "import site; site.addsitedir('" + n.setUp(n.home, n.python, "-c", site) + "')"
	require.NoError(n.t, os.WriteFile(filepath.Join(n.setUp(n.home, python, "-c", site), "torch.pth"), []byte(link), 0o600))
	n.setUp(n.home, python, append([]string{"-m", "pip", "install", "--no-index", "--no-build-isolation"}, requirement...)...)
	return filepath.Dir(python)
}

// requireBuild checks what the muster in bin says of itself.
func (n *newUser) requireBuild(bin, commit string) {
	n.t.Helper()
	var got version.Build
	require.NoError(n.t, json.Unmarshal([]byte(start(n.t, n.use(filepath.Join(bin, "muster"), "version", "--json")).succeed()), &got))
	require.Equal(n.t, version.Build{Version: version.Version, Commit: commit, Go: got.Go, Platform: runtime.GOOS + "/" + runtime.GOARCH}, got)
}

// train runs the training example under a launcher.
func (n *newUser) train(launcher string, args ...string) {
	n.t.Helper()
	require.NoError(n.t, os.CopyFS(filepath.Join(n.home, "examples"), os.DirFS(filepath.Join(n.checkout, "examples"))))
	requireSameWeights(n.t, 1, start(n.t, n.use(launcher, append(args, "examples/train.py", "--steps=20")...)))
}

// trainWithPrograms is for the ways that install both programs in bin.
func (n *newUser) trainWithPrograms(bin string) {
	n.t.Helper()
	assert.Contains(n.t, start(n.t, n.use(filepath.Join(bin, "muster-sync"), "--version")).succeed(), version.Version)
	n.train(filepath.Join(bin, "muster"), "run", "--", n.python)
}

// trainWithTorchrun is for the ways of pip. The environment is not activated.
func (n *newUser) trainWithTorchrun(bin string) {
	n.t.Helper()
	n.train(filepath.Join(bin, "python"), filepath.Join(filepath.Dir(n.python), "torchrun"), "--rdzv-backend=muster")
}

func TestInstallWithGo(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	n := startNewUser(t)
	n.setUp(n.checkout, "go", "install", "./cmd/...")
	n.trainWithPrograms(filepath.Join(n.home, "go/bin"))
}

func TestInstallFromAGitURL(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	n := startNewUser(t)
	repository, commit := n.repository()
	bin := n.pipInstall("git+file://" + repository + "#subdirectory=python")
	n.requireBuild(bin, commit)
	n.trainWithTorchrun(bin)
}

func TestInstallFromARelease(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	if runtime.GOOS != "linux" {
		t.Skip("make dist needs Linux")
	}
	maker, dist := startNewUser(t), t.TempDir()
	repository, commit := maker.repository()
	clone := filepath.Join(maker.home, "muster")
	maker.setUp(maker.home, "git", "clone", repository, clone)
	maker.setUp(clone, "make", "dist", "PLATFORMS=linux/"+runtime.GOARCH, "DIST="+dist, "DIST_PYTHON="+maker.python)
	assert.Empty(t, maker.setUp(clone, "git", "status", "--porcelain", "--ignored"))
	require.NoError(t, os.RemoveAll(clone))

	name := "muster-" + version.Version + "-linux-" + runtime.GOARCH
	verified := allMatches(`(\S+): OK`, maker.setUp(dist, "sha256sum", "-c", "SHA256SUMS"))
	require.Len(t, verified, 2)
	require.Equal(t, name+".tar.gz", verified[0])
	require.Regexp(t, `-py3-none-manylinux.*\.musllinux.*\.whl$`, verified[1])

	t.Run("archive", func(t *testing.T) {
		n := startNewUser(t)
		n.setUp(n.home, "tar", "-xzf", filepath.Join(dist, verified[0]))
		unpacked := filepath.Join(n.home, name)
		requireTexts(t, unpacked, map[string]string{
			"LICENSE": "Apache License", "LICENSE-third-party": "Mozilla Public License", "README.md": "# muster",
			"completions/muster.bash": "complete ", "completions/muster.fish": "complete -c muster", "completions/_muster": "#compdef muster",
		})
		requireStaticAndStripped(t, filepath.Join(unpacked, "muster"))
		requireStaticAndStripped(t, filepath.Join(unpacked, "muster-sync"))
		n.requireBuild(unpacked, commit)
		n.trainWithPrograms(unpacked)
	})
	t.Run("wheel", func(t *testing.T) {
		n := startNewUser(t)
		bin := n.pipInstall(filepath.Join(dist, verified[1]))
		requireTexts(t, filepath.Dir(bin), map[string]string{
			"lib/*/site-packages/muster_rdzv-*/licenses/LICENSE":             "Apache License",
			"lib/*/site-packages/muster_rdzv-*/licenses/LICENSE-third-party": "Mozilla Public License",
			"lib/*/site-packages/muster_rdzv_areal.pth":                      "MUSTER_AREAL",
		})
		n.requireBuild(bin, commit)
		n.trainWithTorchrun(bin)
	})
}

// requireTexts takes patterns of files below dir, and a text that each file has.
func requireTexts(t *testing.T, dir string, texts map[string]string) {
	t.Helper()
	for pattern, text := range texts {
		files, err := filepath.Glob(filepath.Join(dir, pattern))
		require.NoError(t, err)
		require.NotEmpty(t, files, pattern)
		content, err := os.ReadFile(files[0])
		require.NoError(t, err)
		require.True(t, strings.Contains(string(content), text), "%s lacks %q", pattern, text)
	}
}

func requireStaticAndStripped(t *testing.T, path string) {
	t.Helper()
	program, err := elf.Open(path)
	require.NoError(t, err)
	defer program.Close()
	require.Nil(t, program.Section(".interp"), "%s needs a C library", path)
	require.Nil(t, program.Section(".symtab"), "%s has symbols", path)
}
