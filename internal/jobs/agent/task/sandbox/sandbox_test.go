package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/util/machine"
)

func TestASandboxCoversOnlyWhatItIsToldTo(t *testing.T) {
	needs.UserNamespaces(t)
	require.NoError(t, machine.HideFromJobs(), "as an agent does")
	home := t.TempDir()
	at := func(name string) string { return filepath.Join(home, name) }
	for _, name := range []string{"jobs/own/file", "jobs/other/file", "key", "notes"} {
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(at(name)), 0o700),
			os.WriteFile(at(name), []byte(name), 0o600)))
	}
	open := func(job string) *Sandbox {
		s, err := New(View{Hide: []string{at("jobs"), at("key"), at("missing")}, Keep: []string{at("jobs/" + job)}})
		require.NoError(t, err)
		t.Cleanup(s.Close)
		return s
	}
	own, other := open("own"), open("other")
	run := func(script string) string {
		command := own.Command(at("jobs/own"), []string{"/bin/bash", "-c", script})
		cmd := exec.Command(command[0], command[1:]...)
		cmd.Env = own.Environment([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + home, "LD_LIBRARY_PATH=/it's here"})
		output, _ := cmd.Output()
		return strings.TrimSpace(strings.ReplaceAll(string(output), fmt.Sprint("pid ", cmd.Process.Pid), "same pid"))
	}
	for script, want := range map[string]string{
		`cat file ~/notes`: "jobs/own/filenotes",
		`echo pid $$ $UID "$LD_LIBRARY_PATH"`: fmt.Sprint("same pid ",
			os.Getuid(), " /it's here"),
		`ls ..; cat ../other/file ~/key`:                                                  "own",
		`echo >../lost || echo refused`:                                                   "refused",
		`umount -l ~/jobs ~/key; cat ~/key ~/jobs/other/file; echo end`:                   "end",
		fmt.Sprintf(`cat /proc/%d/root/$HOME/jobs/other/file; echo end`, other.holder):    "end",
		fmt.Sprintf(`cat /proc/%d/root/$HOME/key; echo end`, own.parent.Process.Pid):      "end",
		fmt.Sprintf(`cat /proc/%d/root/$HOME/jobs/own/file`, own.holder):                  "jobs/own/file",
		`echo 1 >made; mkdir ~/.cache; echo 2 >~/.cache/made; cat made ~/.cache/made`:     "1\n2",
		`unshare --map-root-user --mount sh -c 'mount -t tmpfs x ~/jobs/own && echo box'`: "box",
	} {
		assert.Equal(t, want, run(script), script)
	}
	assert.FileExists(t, at("jobs/own/made"))
	assert.FileExists(t, at(".cache/made"))
}

func TestAnOrdinaryUserGetsASandboxToo(t *testing.T) {
	needs.Root(t)
	needs.UserNamespaces(t)
	const name, user = "TestASandboxCoversOnlyWhatItIsToldTo", 54321
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+name+"$")
	cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin:/bin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "--- PASS: "+name)
}
