package jobfile

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

func read(text string) (*File, error) { return Read("/lab/job.yml", strings.NewReader(text)) }

func mustRead(t *testing.T, text string) *File {
	t.Helper()
	f, err := read(text)
	require.NoError(t, err)
	return f
}

func assertSpec(t *testing.T, want, got *pb.JobSpec) {
	t.Helper()
	assert.True(t, proto.Equal(want, got), "want %v\ngot  %v", prototext.Format(want), prototext.Format(got))
}

func fullFile(t *testing.T) string {
	text, err := os.ReadFile(filepath.Join("testdata", "full.yml"))
	require.NoError(t, err)
	return string(text)
}

func TestEveryField(t *testing.T) {
	f := mustRead(t, fullFile(t))
	assertSpec(t, &pb.JobSpec{
		Id: "resnet-1", DisplayName: "ResNet für Bilder",
		ExperimentName: "vision", Description: "Two lines\nof text.\n",
		Tags:    map[string]string{"python": "3.10", "draft": ""},
		Command: "python train.py --lr ${{inputs.lr}} --data ${{ inputs.data }} --out ${{outputs.model}}",
		Inputs: map[string]*pb.JobData{
			"lr": {Value: "1e-3"}, "seed": {Value: "007"}, "data": {Type: "uri_folder", Path: "/mnt/images"},
			"labels": {Path: "conf/labels.csv"},
		},
		Outputs: map[string]*pb.JobData{
			"model": {}, "report": {Type: "uri_file", Path: "/mnt/report.txt"},
		},
		EnvironmentVariables: map[string]string{"NCCL_DEBUG": "INFO", "SEED": "${{inputs.seed}}"},
		Resources: &pb.JobResources{
			InstanceCount: 2, GpusPerInstance: 4, CpusPerInstance: 16, MemoryBytesPerInstance: 64 << 30,
			NodeLabels: map[string]string{"rack": "a"},
		},
		Distribution: &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH, ProcessCountPerInstance: 4},
		Tier:         pb.Tier_TIER_SPOT, Priority: pb.Priority_PRIORITY_HIGH, Team: "cv",
		WhenShort:      pb.WhenShort_WHEN_SHORT_THROW_ERROR,
		QueueTimeoutMs: 90 * 60_000, TimeoutMs: 3_600_000, MaxRestarts: new(uint32(0)), StopGraceMs: new(int64(2500)),
		Services: map[string]*pb.JobService{
			"board": {Type: "tensor_board", LogDir: "runs/tb"},
			"lab":   {Type: "jupyter_lab", Command: "jupyter lab", Port: 8888, AllNodes: true},
		},
	}, f.Spec)
	assert.Equal(t, "/lab/src", f.Code)
	assert.Equal(t, []string{
		"/lab/job.yml: ignoring what only Azure ML uses: $schema, environment, compute, resources.instance_type, " +
			"inputs.data.mode",
	}, f.Warnings)
}

func TestAFileSavedOnWindowsReadsTheSame(t *testing.T) {
	want := mustRead(t, fullFile(t))
	windows := strings.NewReplacer("\n", "\r\n", "./src/conf/", `.\src\conf\`, "./src", `.\src`, "runs/tb",
		`runs\tb`).Replace(fullFile(t))
	texts := []string{windows, "\ufeff" + windows}
	for _, order := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
		wide, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(windows)
		require.NoError(t, err)
		texts = append(texts, wide)
	}
	for _, text := range texts {
		got := mustRead(t, text)
		assertSpec(t, want.Spec, got.Spec)
		assert.Equal(t, want.Code, got.Code)
	}
}

func TestJSON(t *testing.T) {
	f := mustRead(t,
		"\ufeff{\r\n\t\"command\": \"ls \\/ \\ud83d\\ude00\",\r\n\t\"inputs\": {\"lr\": 1.10, \"on\": true},\r\n"+
			"\t\"queue_settings\": {\"job_tier\": null, \"priority\": 1.0}, \"resources\": {\"instance_count\": 2.0}}")
	assertSpec(t, &pb.JobSpec{
		Command: "ls / 😀", Inputs: map[string]*pb.JobData{"lr": {Value: "1.10"}, "on": {Value: "true"}},
		Priority: pb.Priority_PRIORITY_LOW, Resources: &pb.JobResources{InstanceCount: 2},
	}, f.Spec)
	_, err := read("{\n\"command\": \"ls\",\n\n\"namr\": \"x\"}")
	assert.EqualError(t, err, `/lab/job.yml: line 4: unknown key "namr"; did you mean "name"?`)
}

func TestSpellings(t *testing.T) {
	for text, want := range map[string]*pb.JobSpec{
		"queue_settings: {job_tier: PREMIUM, priority: Low}": {
			Tier: pb.Tier_TIER_PREMIUM, Priority: pb.Priority_PRIORITY_LOW,
		},
		"queue_settings: {job_tier: Null, priority: 2}":     {},
		"queue_settings: {job_tier: 'null', priority: '3'}": {Priority: pb.Priority_PRIORITY_HIGH},
		"queue_settings: {job_tier: basic}\ntype: Command":  {Tier: pb.Tier_TIER_BASIC},
		"distribution:\nlimits:\nservices: {}\n---\n":       {Services: map[string]*pb.JobService{}},
		"distribution: {type: MPI}": {
			Distribution: &pb.Distribution{Type: pb.Distribution_TYPE_MPI},
		},
		"distribution: {type: TensorFlow, worker_count: 3, parameter_server_count: 1}": {
			Distribution: &pb.Distribution{
				Type: pb.Distribution_TYPE_TENSORFLOW, WorkerCount: 3, ParameterServerCount: 1,
			},
		},
		"distribution: {type: Ray, include_dashboard: True, head_node_additional_args: -v}": {
			Distribution: &pb.Distribution{
				Type: pb.Distribution_TYPE_RAY, IncludeDashboard: true, HeadNodeAdditionalArgs: "-v",
			},
		},
		"tags: &t {a: 1, b: 2}\nenvironment_variables: {<<: *t, b: 3}": {
			Tags: map[string]string{"a": "1", "b": "2"}, EnvironmentVariables: map[string]string{"a": "1", "b": "3"},
		},
	} {
		want.Command, want.Resources = "true", &pb.JobResources{InstanceCount: 1}
		assertSpec(t, want, mustRead(t, "command: true\n"+text).Spec)
	}
}

func TestMistakesAreNamedWithTheirLines(t *testing.T) {
	for text, want := range map[string]string{
		"resorces:\n  instance_count: 2":                    `line 2: unknown key "resorces"; did you mean "resources"?`,
		"resources:\n  instanceCount: 2":                    `line 3: unknown key "resources.instanceCount"; did you mean "instance_count"?`,
		"resources:\n  gpus: 2":                             `did you mean "gpus_per_instance"?`,
		"instance_count: 2":                                 `it belongs under "resources"`,
		"limits: {wibble: 1}":                               "the keys here are max_restarts, stop_grace, timeout",
		"resources: {instance_count: 0}":                    `line 2: resources.instance_count must be a whole number from 1 to 4096, not "0"`,
		"resources: {instance_count: 4097}":                 "from 1 to 4096",
		"resources: {gpus_per_instance: 0.5}":               "a whole number",
		"resources: {gpus_per_instance: NaN}":               "a whole number",
		"resources: [1]":                                    "not a list",
		"queue_settings: {priority: 4}":                     "must be one of 1, 2, 3, high, low, medium",
		"queue_settings: {priority: -1}":                    "must be one of",
		"queue_settings: {job_tier: premum}":                `did you mean "premium"?`,
		"limits: {timeout: -5}":                             "a number of seconds",
		"distribution: pytorch":                             "needs a line `type:`",
		"distribution: {type: horovod}":                     "one of mpi, pytorch, ray, tensorflow",
		"distribution: {type: mpi, worker_count: 2}":        "worker_count does not apply to the type mpi",
		"type: sweep\ntrial: {}":                            `line 2: jobs of type "sweep" are not supported`,
		"$schema: https://example.com/sparkJob.schema.json": `jobs of type "spark"`,
		"jobs: {a: {}}":                                     `jobs of type "pipeline"`,
		"name: ../up":                                       "name must be up to 200 letters",
		"outputs: {../up: }":                                `"../up" is not a valid name for one of the outputs`,
		"outputs: {o: {path: ../up}}":                       "leaves the job's folder",
		"inputs: {x: }":                                     "inputs.x needs either a value or a path",
		"code: azureml:src:1":                               "a folder on this machine",
		"services: {code: {type: vs_code}}":                 "services.code needs a command",
		"environment_variables: [A=1]":                      "`key: value`",
		"limits:\n\ttimeout: 1": "line 3: found character that cannot start any token " +
			"(indent with spaces",
		`code: "C:\Users"`:                                  "a backslash needs 'single quotes'",
		"description: loss: low":                            `put a value that has ": " in quotes`,
		"description: f\xfcr":                               "save the file as UTF-8",
		"command: again":                                    `line 2: mapping key "command" already defined at line 1`,
		"---\ncommand: again":                               "line 2: a second document",
		"tags: &a {<<: *a}":                                 "contains itself",
		"environment_variables: {A: '${{inputs.x'}":         "no }} closes",
		"environment_variables: {A: '${{search_space.x}}'}": "refers to ${{search_space.x}}, which is none of",
		"inputs: {rate: 1}\nenvironment_variables:\n  A: |\n    one\n    ${{inputs.rat}}": "line 6: " +
			"environment_variables.A refers to ${{inputs.rat}}, " +
			"which the job does not define; did you mean ${{inputs.rate}}?",
	} {
		_, err := read("command: true\n" + text)
		if assert.ErrorContains(t, err, want, text) {
			assert.NotContains(t, err.Error(), "\n", "one mistake is one line")
		}
	}
	for text, want := range map[string]string{
		"": "the file is empty", "# nothing\n": "the file is empty", "name: x": "has no command", "- a": "not a list",
		"command: [a, b]": "must be text", strings.Repeat("#", maxFileBytes+1): "at most 1 MiB",
	} {
		_, err := read(text)
		assert.ErrorContains(t, err, want)
	}
}

func TestWhatIsNotSentIsWarnedOf(t *testing.T) {
	f := mustRead(t, "command: true\ncode: src\ncompute: big\ninputs:\n  a: {path: data}\n  b: {path: 'azureml:d:1'}")
	assert.Equal(t, "/lab/data", f.Spec.GetInputs()["a"].GetPath())
	assert.Equal(t, []string{
		"/lab/job.yml: ignoring what only Azure ML uses: compute",
		"/lab/job.yml: line 3: the job gets no GPUs unless resources.gpus_per_instance asks for them",
		"/lab/job.yml: line 5: inputs.a.path is outside the code and is not sent; the nodes must have /lab/data",
		`/lab/job.yml: line 6: inputs.b.path is not fetched; the job gets "azureml:d:1" as it stands`,
	}, f.Warnings)
}

func FuzzRead(f *testing.F) {
	full, err := os.ReadFile(filepath.Join("testdata", "full.yml"))
	require.NoError(f, err)
	f.Add(full)
	f.Add([]byte(`{"command": "x", "tags": {"a": [1, {"b": null}]}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if file, err := Read("job.yml", bytes.NewReader(text)); err == nil {
			assert.NotEmpty(t, file.Spec.GetCommand())
			assert.Positive(t, file.Spec.GetResources().GetInstanceCount())
		}
	})
}
