package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAJobReadsNeitherAnothersWorkspaceNorTheAgentsCredentials(t *testing.T) {
	needs.UserNamespaces(t)
	home := t.TempDir()
	for _, name := range []string{"key", "password", "passed", "notes", ".aws/credentials", ".azure/token",
		".config/gcloud/a"} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(home, name), []byte(name+" "), 0o600))
	}
	t.Setenv("HOME", home)
	t.Setenv("MUSTER_PASSWORD_FILE", filepath.Join(home, "password"))
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", filepath.Join(home, "passed"))
	t.Setenv("AZURE_CONFIG_DIR", filepath.Join(home, ".azure"))
	l := startLab(t, 0)
	cfg := l.config("n0")
	cfg.WorkDir, cfg.CredentialFiles = filepath.Join(home, ".muster/agents/n0"), []string{filepath.Join(home, "key")}
	cfg.Env = Inheritable(os.Environ(), []string{"GORACE", "GOOGLE_*", "AZURE_CONFIG_DIR"})
	l.startAgent(cfg)
	l.wait(l.start(script("first", 1, 0, `echo first >file`)), pb.JobState_JOB_STATE_SUCCEEDED)

	const look = `echo $(cat ../../first.*/code/file ~/key ~/password ~/passed ~/notes \
		~/.a*/* ~/.config/*/* 2>/dev/null)`
	for _, kind := range []pb.Distribution_Type{pb.Distribution_TYPE_NONE, pb.Distribution_TYPE_PYTORCH,
		pb.Distribution_TYPE_TENSORFLOW} {
		spec := script(kind.String(), 1, 0, look+`; until [ -e served ]; do sleep 0.02; done`)
		spec.Distribution = &pb.Distribution{Type: kind}
		spec.Services = map[string]*pb.JobService{"look": {Type: "custom", Command: look + "; touch served"}}
		w := l.workspace(l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED), 0)
		assert.Equal(t, "passed notes .azure/token", l.line(w.Log(0)), kind)
		assert.Equal(t, "passed notes .azure/token", l.line(w.ServiceLog("look")), kind)
	}
}

func TestAnAgentThatDoesNotIsolateJobsSaysSo(t *testing.T) {
	for variable, reason := range map[string]string{isolateVariable: isolateVariable + " is false",
		"PATH": "nsenter|only Linux"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "false")
			l := startLab(t, 1)
			job := l.wait(l.start(script("open", 1, 0, `:`)), pb.JobState_JOB_STATE_SUCCEEDED)
			assert.Regexp(t, "other jobs on n0 can read this job's files: .*("+reason+")",
				l.line(l.workspace(job, 0).NodeLog()))
		})
	}
}

func TestAJobDoesNotSeeTheTemporaryFilesOfOneThatStartsLater(t *testing.T) {
	needs.UserNamespaces(t)
	t.Parallel()
	l, named := startLab(t, 1), filepath.Join(t.TempDir(), "named")
	first := l.start(script("first", 1, 0, `until [ -s `+named+` ]; do sleep 0.02; done
		touch $TMPDIR/own && [ ! -e $(cat `+named+`) ]`))
	l.start(script("later", 1, 0, `touch $TMPDIR/file; echo $TMPDIR/file >`+named+`; sleep 600`))
	l.wait(first, pb.JobState_JOB_STATE_SUCCEEDED)
	assert.FileExists(t, l.line(named))
}
