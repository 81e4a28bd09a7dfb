package discover

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

// hostWith has the NAME=value settings, in which "+" stands for a space, and one file.
func hostWith(settings, path, text string) Host {
	env := map[string]string{}
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		env[name] = strings.ReplaceAll(value, "+", " ")
	}
	return Host{Name: "train-3", Getenv: func(name string) string { return env[name] },
		ReadFile: func(name string) ([]byte, error) {
			if name != path {
				return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
			}
			return []byte(text), nil
		}}
}

const (
	srun   = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 ENVIRONMENT=BATCH SLURM_NNODES=3 SLURM_NODEID=2 SLURM_GPUS_ON_NODE=8 "
	mpirun = "OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_LOCAL_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 "
)

func TestPlaces(t *testing.T) {
	for settings, want := range map[string]*Place{
		"": nil,
		srun + "SLURM_NTASKS=3 SLURM_PROCID=2 SLURM_LOCALID=0": {"Slurm", "slurm-77.2",
			3, 2, 8, 0, 1, 0, 0},
		srun + "SLURM_NTASKS=11 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_TASKS_PER_NODE=4(x2),3": {"Slurm", "slurm-77.2",
			11, 9, 1, 1, 3, 2, 3},
		srun + "SLURM_NTASKS=12 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_RESTART_COUNT=1": {"Slurm",
			"slurm-77.2-r1", 12, 9, 1, 1, 4, 2, 3},
		srun + "SLURM_NTASKS=24 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=1": {"Slurm", "slurm-77.2",
			2, 1, 8, 0, 1, 0, 0},
		"SLURM_JOB_ID=77 SLURM_NNODES=2 SLURM_NODEID=1": {"Slurm", "slurm-77", 2,
			1, 1, 0, 1, 0, 0},
		"SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 ENVIRONMENT=BATCH":                nil,
		"SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=4294967290":         nil,
		"SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_PTY_PORT=1": nil,
		mpirun + "PMIX_NAMESPACE=prterun-a-9@1 " + srun + "SLURM_NTASKS=3 JOB_COMPLETION_INDEX=0": {"Open MPI",
			"mpi-prterun-a-9@1", 6, 4, 1, 1, 3, 0, 0},
		mpirun + "OMPI_MCA_ess_base_jobid=123 OMPI_COMM_WORLD_NODE_RANK=1": {"Open MPI", "mpi-123",
			6, 4, 1, 1, 3, 0, 0},
		"JOB_COMPLETION_INDEX=3":                             {"Kubernetes", "k8s-train.team", 0, 3, 1, 0, 1, 0, 0},
		"JOB_COMPLETION_INDEX=1 HOSTNAME=my-job-1.svc.local": {"Kubernetes", "k8s-my-job.team", 0, 1, 1, 0, 1, 0, 0},
		"JOB_COMPLETION_INDEX=1 HOSTNAME=gpu-11":             {"Kubernetes", "", 0, 1, 1, 0, 1, 0, 0},
	} {
		got, err := Find(hostWith(settings, kubernetesNamespaceFile, "team\n"))
		require.NoError(t, err, settings)
		assert.Equal(t, want, got, settings)
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for settings, want := range map[string]string{
		srun + "SLURM_NTASKS=many":                           `SLURM_NTASKS is "many"`,
		srun + "SLURM_NTASKS=3 SLURM_PROCID=3":               "SLURM_PROCID is 3, but the environment counts 3 tasks",
		srun + "SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=4(x2)":   `"4(x2)", which has no count for SLURM_NODEID 2`,
		srun + "SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=4(x,2,2": `SLURM_TASKS_PER_NODE is "4(x,2,2"`,
		mpirun + "OMPI_COMM_WORLD_RANK=-1":                   `OMPI_COMM_WORLD_RANK is "-1"`,
		"JOB_COMPLETION_INDEX=$(INDEX)":                      `JOB_COMPLETION_INDEX is "$(INDEX)"`,
		"PHILLY_RUNTIME_CONFIG=/gone":                        "read PHILLY_RUNTIME_CONFIG: open /gone",
	} {
		_, err := Find(hostWith(settings, "", ""))
		assert.ErrorContains(t, err, want)
	}
}

func TestTasksShareTheirMachinesDevices(t *testing.T) {
	place := Place{LocalTask: 1, LocalTasks: 3}
	assert.Equal(t, []string{"LOCAL_RANK=1", "LOCAL_WORLD_SIZE=3"}, place.LocalEnv(0, 1))
	assert.Equal(t, []string{"LOCAL_RANK=3", "LOCAL_WORLD_SIZE=6"}, place.LocalEnv(1, 2))
}

func phillySample(t *testing.T) string {
	text, err := os.ReadFile("testdata/philly.json")
	require.NoError(t, err)
	return string(text)
}

func underPhilly(text, server string, settings ...string) (*Place, error) {
	return Find(hostWith("PHILLY_RUNTIME_CONFIG=/job.json SSH_CONNECTION=10.0.0.1+50000+"+server+" "+
		strings.Join(settings, " "), "/job.json", text))
}

func TestPhilly(t *testing.T) {
	clean := phillySample(t)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	head, err := underPhilly(clean, "10.0.0.7+2200")
	require.NoError(t, err)
	id := head.RunID
	require.Regexp(t, `^philly-\w{12}$`, id)

	for form, text := range map[string]string{
		"clean":          clean,
		"BOM and CRLF":   "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-16":         wide,
		"quoted numbers": regexp.MustCompile(`: (\d+)`).ReplaceAllString(clean, `: "$1"`),
		"floats":         regexp.MustCompile(`: (\d+)`).ReplaceAllString(clean, `: $1.0`),
		"sparse indices": strings.Replace(clean, `"index": 2`, `"index": 10`, 1),
	} {
		for server, want := range map[string]*Place{
			"10.0.0.7+2200":           {"Philly", id, 3, 0, 2, 0, 1, 0, 0},
			"::ffff:10.0.0.7+2201":    {"Philly", id, 3, 1, 1, 0, 1, 0, 0},
			"fd00:0:0:0:0:0:0:8+2200": {"Philly", id, 3, 2, 3, 0, 1, 0, 0},
		} {
			got, err := underPhilly(text, server)
			require.NoError(t, err, form)
			assert.Equal(t, want, got, form)
		}
	}

	other, err := underPhilly(strings.Replace(clean, "2201", "2202", 1), "10.0.0.7+2200")
	require.NoError(t, err)
	assert.NotEqual(t, id, other.RunID)
	perGPU, err := underPhilly(clean, "", mpirun)
	require.NoError(t, err)
	assert.Equal(t, &Place{"Open MPI", id, 6, 4, 1, 1, 3, 0, 0}, perGPU)
	perContainer, err := underPhilly(clean, "10.0.0.7+2200", "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=0")
	require.NoError(t, err)
	assert.Equal(t, head, perContainer)
}

func TestBadPhillyFilesAreExplained(t *testing.T) {
	clean := phillySample(t)
	with := func(old, replacement string) string { return strings.Replace(clean, old, replacement, 1) }
	for text, want := range map[string]string{
		"":                                  "/job.json, in which line 1 is not JSON",
		with(`2201,`, `2201`):               "/job.json, in which line 5 is not JSON",
		`{"containers": []}`:                `there is no "containers" map`,
		`{"containers": {"a": null}}`:       `container "a" has no "index"`,
		with(`"ip": "fd00::8", `, ""):       `container "container_b" has no "ip"`,
		with(`"index": 1`, `"index": null`): `container "container_a" has no "index"`,
		with(`Count": 3`, `Count": 1.5`):    `has "1.5" for "containerGpuCount"`,
		with(`fd00::8`, `gpu8`):             `"gpu8" is not an IP address`,
		with(`2201`, `70000`):               `"70000" is not a port`,
		with(`"index": 2`, `"index": 0`):    `containers "container_b" and "container_c" both have index 0`,
		with(`2201`, `2200`):                `containers "container_a" and "container_c" are both at 10.0.0.7:2200`,
		with(`"sshdPort": 2200`, `"sshdPort": 22`): "SSH_CONNECTION puts it at 10.0.0.7:2200, " +
			"but the file has 10.0.0.7:22, 10.0.0.7:2201, [fd00::8]:2200",
	} {
		_, err := underPhilly(text, "10.0.0.7+2200")
		assert.ErrorContains(t, err, want)
	}
	_, err := underPhilly(clean, "")
	assert.ErrorContains(t, err, `SSH_CONNECTION is "10.0.0.1 50000 "`)
}
