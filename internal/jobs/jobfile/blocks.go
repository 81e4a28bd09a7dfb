package jobfile

import (
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/fsm/checks"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The other limits are those of package checks, which the cluster enforces.
const (
	maxTensorFlowTasks = 10_000
	maxCPUs            = 1 << 16
)

// homes has the block of each key that people put elsewhere.
var homes = map[string]string{
	"instance_count": "resources", "gpus_per_instance": "resources", "cpus_per_instance": "resources",
	"memory_per_instance": "resources", "node_labels": "resources", "process_count_per_instance": "distribution",
	"job_tier": "queue_settings", "priority": "queue_settings", "team": "queue_settings",
	"resource_exhausted_strategy": "queue_settings", "timeout": "limits", "max_restarts": "limits",
	"stop_grace": "limits",
}

var (
	namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$`)
	keyPattern  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]{0,99}$`)
)

func (f *File) job(top value) {
	spec := f.Spec
	top.block(keys{
		"type":                  nil,
		"name":                  into(&spec.Id, value.name),
		"display_name":          into(&spec.DisplayName, value.text),
		"experiment_name":       into(&spec.ExperimentName, value.text),
		"description":           into(&spec.Description, value.text),
		"tags":                  into(&spec.Tags, value.texts),
		"command":               into(&spec.Command, f.template),
		"code":                  f.code,
		"inputs":                nil,
		"outputs":               into(&spec.Outputs, named(output)),
		"environment_variables": f.environment,
		"resources":             f.resources,
		"distribution":          f.distribution,
		"queue_settings":        f.queueSettings,
		"limits":                f.limits,
		"services":              into(&spec.Services, named(f.service)),
		storageKey:              f.storage,
	}, "$schema", "compute", "environment", "identity", "properties", "is_deterministic", "notification_setting",
		"parent_job_name", "id", "status", "creation_context", "log_files", "parameters")
	// Inputs' paths depend on where the code is.
	if v, ok := top.find("inputs"); ok {
		spec.Inputs = named(f.input)(v)
	}
	if strings.TrimSpace(spec.Command) == "" && len(top.errors) == 0 {
		top.errorf("the job has no command")
	}
	if compute, ok := top.find("compute"); ok && !has(top, "resources", "gpus_per_instance") {
		compute.warnf("the job gets no GPUs unless resources.gpus_per_instance asks for them")
	}
}

func has(v value, path ...string) (ok bool) {
	for _, key := range path {
		if v, ok = v.find(key); !ok {
			break
		}
	}
	return ok
}

func (v value) name() string {
	name := strings.TrimSpace(v.text())
	if v.node.Kind == yaml.ScalarNode && !namePattern.MatchString(name) {
		v.mustBe("up to 200 letters, digits, '-', '_' and '.', beginning with a letter or digit")
	}
	return name
}

// named reads a block whose keys the user chooses. They become names of files.
func named[T any](read func(value) T) func(value) map[string]T {
	return func(v value) map[string]T {
		all := map[string]T{}
		for entry := range v.entries() {
			if !keyPattern.MatchString(entry.key) {
				entry.errorf(
					"%q is not a valid name for one of the %s: use up to 100 letters, digits, '-', '_' and '.', "+
						"beginning with neither '-' nor '.'", entry.key, v.path)
			}
			all[entry.key] = read(entry)
		}
		return all
	}
}

func (f *File) environment(v value) {
	f.Spec.EnvironmentVariables = map[string]string{}
	for entry := range v.entries() {
		if entry.key == "" || strings.ContainsAny(entry.key, "=\x00") {
			entry.errorf("%q is not a valid name for an environment variable; write `NAME: value`", entry.key)
		}
		f.Spec.EnvironmentVariables[entry.key] = f.template(entry)
	}
}

func (f *File) resources(v value) {
	r := f.Spec.Resources
	v.block(keys{
		"instance_count":      countInto(&r.InstanceCount, 1, checks.MaxNodes),
		"gpus_per_instance":   countInto(&r.GpusPerInstance, 0, checks.MaxNodeGPUs),
		"cpus_per_instance":   countInto(&r.CpusPerInstance, 0, maxCPUs),
		"memory_per_instance": into(&r.MemoryBytesPerInstance, value.bytes),
		"node_labels":         into(&r.NodeLabels, value.texts),
	}, "instance_type", "properties", "shm_size", "docker_args", "locations", "max_instance_count")
}

func (f *File) distribution(v value) {
	kind, ok := v.find("type")
	if !ok {
		if v.node.Kind == yaml.ScalarNode || len(slices.Collect(v.entries())) > 0 {
			v.errorf("distribution needs a line `type:` below it, with pytorch, tensorflow, mpi or ray")
		}
		return
	}
	d := &pb.Distribution{Type: choose(kind, map[string]pb.Distribution_Type{
		"pytorch": pb.Distribution_TYPE_PYTORCH, "tensorflow": pb.Distribution_TYPE_TENSORFLOW,
		"mpi": pb.Distribution_TYPE_MPI, "ray": pb.Distribution_TYPE_RAY,
	})}
	f.Spec.Distribution = d
	known := keys{"type": nil}
	only := func(types []pb.Distribution_Type, own keys) {
		for key, read := range own {
			known[key] = func(v value) {
				if d.Type != pb.Distribution_TYPE_NONE && !slices.Contains(types, d.Type) {
					v.errorf("%s does not apply to the type %s", v.path, kind.node.Value)
				}
				read(v)
			}
		}
	}
	only([]pb.Distribution_Type{pb.Distribution_TYPE_PYTORCH, pb.Distribution_TYPE_MPI}, keys{
		"process_count_per_instance": countInto(&d.ProcessCountPerInstance, 1, checks.MaxProcessesOnNode),
	})
	only([]pb.Distribution_Type{pb.Distribution_TYPE_TENSORFLOW}, keys{
		"worker_count":           countInto(&d.WorkerCount, 1, maxTensorFlowTasks),
		"parameter_server_count": countInto(&d.ParameterServerCount, 0, maxTensorFlowTasks),
	})
	only([]pb.Distribution_Type{pb.Distribution_TYPE_RAY}, keys{
		"port":                        into(&d.Port, value.port),
		"address":                     into(&d.Address, value.text),
		"include_dashboard":           into(&d.IncludeDashboard, value.boolean),
		"dashboard_port":              into(&d.DashboardPort, value.port),
		"head_node_additional_args":   into(&d.HeadNodeAdditionalArgs, value.text),
		"worker_node_additional_args": into(&d.WorkerNodeAdditionalArgs, value.text),
	})
	v.block(known)
}

func (f *File) queueSettings(v value) {
	spec := f.Spec
	v.block(keys{
		"job_tier": func(v value) {
			spec.Tier = choose(v, map[string]pb.Tier{
				"premium": pb.Tier_TIER_PREMIUM, "standard": pb.Tier_TIER_STANDARD, "basic": pb.Tier_TIER_BASIC,
				"spot": pb.Tier_TIER_SPOT, "null": pb.Tier_TIER_STANDARD,
			})
		},
		"priority": func(v value) {
			spec.Priority = choose(v, map[string]pb.Priority{
				"low": pb.Priority_PRIORITY_LOW, "medium": pb.Priority_PRIORITY_MEDIUM,
				"high": pb.Priority_PRIORITY_HIGH,
				"1":    pb.Priority_PRIORITY_LOW, "2": pb.Priority_PRIORITY_MEDIUM, "3": pb.Priority_PRIORITY_HIGH,
			})
		},
		"team": into(&spec.Team, value.name),
		"resource_exhausted_strategy": func(v value) {
			spec.WhenShort = choose(v, map[string]pb.WhenShort{
				"waiting": pb.WhenShort_WHEN_SHORT_WAITING, "throw_error": pb.WhenShort_WHEN_SHORT_THROW_ERROR,
				"ignore": pb.WhenShort_WHEN_SHORT_IGNORE,
			})
		},
		"timeout": into(&spec.QueueTimeoutMs, value.milliseconds),
	})
}

func (f *File) limits(v value) {
	v.block(keys{
		"timeout":      into(&f.Spec.TimeoutMs, value.milliseconds),
		"max_restarts": func(v value) { f.Spec.MaxRestarts = new(v.count(0, checks.MaxRestarts)) },
		"stop_grace":   func(v value) { f.Spec.StopGraceMs = new(v.milliseconds()) },
	}, "job_limits_type")
}

func (f *File) service(v value) *pb.JobService {
	s := &pb.JobService{}
	before := len(v.errors)
	kind := func(v value) { s.Type = v.oneOf("tensor_board", "jupyter_lab", "vs_code", "ssh", "custom") }
	v.block(keys{
		"type":             kind,
		"job_service_type": kind,
		"command":          into(&s.Command, f.template),
		"port":             into(&s.Port, value.port),
		"nodes":            func(v value) { s.AllNodes = v.oneOf("all", "first") == "all" },
		"log_dir":          func(v value) { s.LogDir = strings.ReplaceAll(f.template(v), `\`, "/") },
		"properties":       into(&s.Properties, value.texts),
	}, "ssh_public_keys", "endpoint", "status")
	switch {
	case len(v.errors) > before:
	case s.Type == "":
		v.errorf("%s needs a type: tensor_board, jupyter_lab, vs_code, ssh or custom", v.path)
	case s.Type != "tensor_board" && strings.TrimSpace(s.Command) == "":
		v.errorf("%s needs a command; only tensor_board has a default", v.path)
	}
	return s
}
