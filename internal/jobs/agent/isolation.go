package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/agent/task/sandbox"
	"github.com/muster/muster/internal/jobs/workspace"
)

// isolateVariable is set to false where jobs need what a user namespace takes away, such as sudo.
const isolateVariable = "MUSTER_ISOLATE_JOBS"

// credentialVariables name the files and folders with which the agent reaches the cluster or a storage.
var credentialVariables = []string{
	"MUSTER_KEY", "MUSTER_PASSWORD_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG",
	"AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE",
	"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
	"AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CONFIG_DIR",
}

// privateInHome are where the clouds' SDKs look for credentials, and where this user's agents work, by default.
var privateInHome = []string{".aws", ".azure", ".azd", ".config/gcloud", ".muster/agents"}

// chooseIsolation decides which paths are hidden from jobs, or logs why this machine cannot hide any.
func chooseIsolation(workDir string, credentialFiles, inherited []string, log hclog.Logger) (task.Isolation, error) {
	setting := cmp.Or(os.Getenv(isolateVariable), "true")
	wanted, err := strconv.ParseBool(setting)
	if err != nil {
		return task.Isolation{}, fmt.Errorf("%s is %q; set it to true or false", isolateVariable, setting)
	}
	hidden, err := privatePaths(workDir, credentialFiles, inherited)
	if err != nil {
		return task.Isolation{}, err
	}
	lacking := errors.New(isolateVariable + " is false")
	if wanted {
		lacking = sandbox.Check(sandbox.View{Hide: hidden})
	}
	if lacking != nil {
		log.Warn("jobs are not isolated: each can read the others' workspaces and this agent's files",
			"reason", lacking)
	}
	return task.Isolation{Hidden: hidden, Lacking: lacking}, nil
}

// privatePaths lists what jobs must not read. It omits the rest of the work directory, which may hold data sets too.
func privatePaths(workDir string, credentialFiles, inherited []string) ([]string, error) {
	paths := slices.Clone(credentialFiles)
	var passed []string // the operator means these for jobs
	for _, name := range credentialVariables {
		if file := os.Getenv(name); slices.Contains(inherited, name+"="+file) {
			passed = append(passed, filepath.Clean(file))
		} else {
			paths = append(paths, file)
		}
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return path == "" })
	paths = append(paths, workspace.Folder(workDir), filepath.Join(workDir, trashName))
	if home, err := os.UserHomeDir(); err == nil {
		for _, name := range privateInHome {
			folder := filepath.Join(home, name)
			if !slices.ContainsFunc(passed, func(file string) bool { return workspace.Within(file, folder) }) {
				paths = append(paths, folder)
			}
		}
	}
	for i, path := range paths {
		var err error
		if paths[i], err = filepath.Abs(path); err != nil {
			return nil, err
		}
	}
	return paths, nil
}
