package agent

import (
	"path"
	"slices"
	"strings"
)

// machineVariables describe the machine and its software. A credential can have any name, so a job inherits only the
// variables that are listed.
var machineVariables = []string{
	"PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH", "XDG_CACHE_HOME",
	"SSL_CERT_FILE", "SSL_CERT_DIR",
	"PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "CONDA_EXE",
	"NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_TF32_OVERRIDE", // and not NVIDIA_API_KEY
	"CUDA_*", "NCCL_*", "GLOO_*", "UCX_*", "FI_*", "OMP_*", "OMPI_MCA_*", "PRTE_MCA_*",
}

// Inheritable returns the settings of environ that jobs may see: those that describe the machine, and those whose names
// match one of the shell patterns. Variables that begin with MUSTER_ hold the agent's credentials, so a pattern must
// name them in full.
func Inheritable(environ, patterns []string) []string {
	patterns = slices.Concat(machineVariables, patterns)
	return slices.DeleteFunc(slices.Clone(environ), func(setting string) bool {
		name, _, _ := strings.Cut(setting, "=")
		if strings.HasPrefix(name, "MUSTER_") {
			return !slices.Contains(patterns, name)
		}
		return !slices.ContainsFunc(patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, name) // a bad pattern matches nothing
			return matches
		})
	})
}
