package task

import (
	"fmt"
	"strings"

	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/lists"
)

func setting(name string, value any) string { return fmt.Sprint(name, "=", value) }

// environment returns a process's whole environment. If a variable is set twice, the later setting wins.
func (t *task) environment(p process) []string {
	env := append([]string{"PYTHONUNBUFFERED=1", setting("TMPDIR", t.scratch)}, p.defaults...)
	env = append(env, t.Env...)
	for name, value := range t.spec.GetEnvironmentVariables() {
		env = append(env, setting(name, t.expand(value)))
	}
	env = append(env,
		setting("CUDA_VISIBLE_DEVICES", strings.Join(t.GPUs, ",")),
		setting("NODE_RANK", t.NodeRank),
		setting("MUSTER_NODE_COUNT", len(t.peers)),
		setting("MUSTER_NODE_NAME", t.name()),
		setting("MUSTER_NODE_ADDRESS", t.address()),
		setting("MUSTER_JOB_ID", t.spec.GetId()),
		setting("MUSTER_ATTEMPT", t.attempt()),
		setting("MUSTER_TENSORBOARD_DIR", t.Workspace.TensorBoard()),
		setting(MarkName, t.Mark),
	)
	return t.sandbox.Environment(append(env, p.env...))
}

// rankEnvironment is what one rank has beyond the rest of the node's processes.
func (t *task) rankEnvironment(rank int) []string {
	env := []string{
		setting("MUSTER_MODELS_DIR", t.Workspace.Folder(rank, workspace.Models)),
		setting("MUSTER_LOGS_DIR", t.Workspace.Folder(rank, workspace.Logs)),
		setting("MUSTER_RESULT_DIR", t.Workspace.Folder(rank, workspace.Result)),
	}
	for name, value := range t.spec.GetDistribution().GetRankEnvironments()[uint32(rank)].GetVariables() {
		env = append(env, setting(name, value))
	}
	return env
}

// expand fills in ${{inputs.x}} and ${{outputs.x}}.
func (t *task) expand(text string) string { return t.Workspace.Expand(text, t.spec) }

// command returns the job's command.
func (t *task) command() []string { return t.isolated(shell(t.expand(t.spec.GetCommand()))) }

// shell runs a script as Azure ML does, with bash.
func shell(script string) []string { return []string{"/bin/bash", "-c", script} }

// quote returns words as a shell would need them.
func quote(words ...string) string {
	quoted := lists.Map(words, func(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" })
	return strings.Join(quoted, " ")
}
